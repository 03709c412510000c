"""What the stand-ins share: the real signatures, the real demands on memory, and attention itself."""

import inspect
import json
from itertools import pairwise
from pathlib import Path

import torch

# Read from each library's source by scripts/record_signatures.py.
SIGNATURES = json.loads(Path(__file__).with_name("signatures.json").read_text())
HALF = (torch.float16, torch.bfloat16)

# The name of each stand-in function as it is called.
calls = []


def real(library, name, body):
    """A function with the real signature and defaults, which hands `body` the arguments that it names.

    The others must keep their defaults, as the stand-in would not act on them. `**kwargs` vanish, as they do
    in the real library.
    """
    text = SIGNATURES[library][name]
    namespace = {"body": body, "note": _note}
    exec(f"def shape({text}): pass", namespace)
    parameters = inspect.signature(namespace["shape"]).parameters
    used = [one for one in parameters if one in inspect.signature(body).parameters]
    unused = [p for p in parameters.values() if p.name not in used and p.kind != p.VAR_KEYWORD]
    lines = [
        f"def function({text}):",
        *(f"    assert {p.name} == {p.default!r}, 'the stand-in has no {p.name}'" for p in unused),
        f"    note({name!r})",
        f"    return body({', '.join(f'{one}={one}' for one in used)})",
    ]
    exec("\n".join(lines), namespace)
    return namespace["function"]


def _note(name):
    if not torch.compiler.is_compiling():
        calls.append(name)


def require_readable(*tensors):
    """Real kernels misread, or fault on, rows that are strided or don't start on 16 bytes."""
    for x in tensors:
        step = 16 // x.element_size()
        assert x.stride(-1) == 1, "the last stride must be 1"
        assert all(size == 1 or s % step == 0 for size, s in zip(x.shape[:-1], x.stride(), strict=False))
        assert torch.compiler.is_compiling() or x.storage_offset() % step == 0, "misaligned address"


def attend(
    q,
    k,
    v,
    scale,
    left=None,
    right=None,
    *,
    softcap=0.0,
    bias=None,
    dropout_p=0.0,
    sinks=None,
    scores_dtype=torch.float32,
):
    """On (batch, length, heads, dim), with a bottom-right window. A row with no key is NaN."""
    assert q.dtype == k.dtype == v.dtype and q.shape[2] % k.shape[2] == 0 and k.shape[:3] == v.shape[:3]
    assert q.shape[0] <= 65535 and q.shape[1] > 0 and k.shape[1] > 0, "invalid launch configuration"
    scale = q.shape[3] ** -0.5 if scale is None else scale
    assert scale > 0, "kernels take the top score before they scale"
    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    scores = (q @ k.repeat_interleave(group, 1).mT * scale).to(scores_dtype).float()
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    q_len, k_len = scores.shape[2:]
    diagonal = torch.arange(k_len) - torch.arange(q_len)[:, None] - (k_len - q_len)
    if left is not None:
        scores = scores.masked_fill(diagonal < -left, -torch.inf)
    if right is not None:
        scores = scores.masked_fill(diagonal > right, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    lse = scores.logsumexp(3)
    weights = torch.nn.functional.dropout(scores.softmax(3)[..., :k_len], dropout_p)
    return (weights @ v.repeat_interleave(group, 1)).transpose(1, 2).to(dtype).contiguous(), lse


def each_sequence(attend_one, q, k, v, q_offsets, k_offsets, max_q=None, max_k=None):
    """On (tokens, heads, dim). The LSE is (heads, tokens)."""
    assert q_offsets.dtype == k_offsets.dtype == torch.int32 and q_offsets.shape == k_offsets.shape
    assert (q_offsets[-1], k_offsets[-1]) == (len(q), len(k))
    results = []
    for rows, keys in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
        assert max_q is None or (rows[1] - rows[0] <= max_q and keys[1] - keys[0] <= max_k)
        results.append(attend_one(q[None, slice(*rows)], k[None, slice(*keys)], v[None, slice(*keys)]))
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)
