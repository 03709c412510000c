"""Drawn calls of FlashAttention's functions, each with its meaning, worked out one sequence at a time."""

import itertools
import math
from typing import NamedTuple

import torch

from tests import reference
from tests.provider_checks import results


class Sizes(NamedTuple):
    """What decides a compiled kernel is fixed here, and the rest is drawn."""

    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    dim: int = 16
    longest: int = 40
    heads: int = 4

    def normal(self, *shape, grad=False):
        return torch.randn(*shape, self.dim).to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class Call(NamedTuple):
    """`meaning` takes float64 copies of `qkv`, and gives the output and log-sum-exp."""

    function: str
    qkv: list
    options: dict
    meaning: object

    def on(self, library):
        """The results and gradients, with -inf for an empty row whatever the library gives."""
        flag = "return_softmax_lse" if "kvcache" in self.function else "return_attn_probs"
        out, lse, *_ = getattr(library, self.function)(*self.qkv, **self.options, **{flag: True})
        assert out.is_contiguous() and lse.is_contiguous() and out.dtype == self.qkv[0].dtype
        return _results(out, lse.masked_fill(lse == math.inf, -math.inf), self.qkv)

    def expected(self):
        qkv = [x.detach().double().requires_grad_(x.requires_grad) for x in self.qkv]
        return _results(*self.meaning(*qkv), qkv)


def _results(out, lse, qkv):
    found = results(out, None, dict(zip("qkv", qkv, strict=True)))
    return {**found, "lse": lse.detach().masked_fill(lse == -math.inf, -1)}


def assert_agree(actual, wanted, bound=None):
    assert actual.keys() == wanted.keys()
    # Where every row sees one key, dQ and dK are truly zero, and are measured against dV.
    is_zero = {name: name in ("dq", "dk") and x.norm() < 1e-9 for name, x in wanted.items()}
    found = {
        name: (
            (actual[name].double() - x).norm() / (wanted["dv"] if is_zero[name] else x).double().norm()
        ).item()
        for name, x in wanted.items()
    }
    bound = bound or max(2 * torch.finfo(actual["out"].dtype).eps, 1e-5)
    assert all(error < bound for error in found.values()), found


def assert_right(call, library, bound=None):
    wanted = call.expected()  # First: the call may append to its cache.
    assert_agree(call.on(library), wanted, bound)


def one_sequence(q, k, v, options, index):
    """On (length, heads, dim). Gives that, and (heads, length)."""
    distance = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    distance = distance.to(q.device)
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    keep = ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))
    bias = None
    if (slopes := options.get("alibi_slopes")) is not None:
        bias = -(slopes if slopes.dim() == 1 else slopes[index]).double()[:, None, None] * distance.abs()
    scale, softcap = options.get("softmax_scale"), options.get("softcap") or None
    qkv = [x.transpose(0, 1) for x in (q, k, v)]
    out, lse = reference.attention(*qkv, keep=keep, bias=bias, scale=scale, softcap=softcap)
    return out.transpose(0, 1), lse


def _stacked(pairs):
    return [torch.stack(parts) for parts in zip(*pairs, strict=True)]


def _options(draw, sizes, count, features):
    options = {"causal": draw.random() < 0.5, "softmax_scale": draw.choice([None, 0.11])}
    if "window" in features and draw.random() < 0.5:
        options["window_size"] = tuple(
            draw.choice([-1, 0, draw.randint(1, sizes.longest // 2)]) for _ in "lr"
        )
    if "softcap" in features and draw.random() < 0.5:
        options["softcap"] = 2.0
    if "alibi" in features:
        shape = draw.choice([(sizes.heads,), (count, sizes.heads)])
        options["alibi_slopes"] = (0.3 * torch.rand(shape)).to(sizes.device)
    if "deterministic" in features:
        options["deterministic"] = True
    return options


def batched(draw, sizes, features=(), grad=True):
    batch, kv_heads = draw.randint(1, 3), draw.choice([sizes.heads // 2, sizes.heads])
    q_len = draw.randint(sizes.longest // 2, sizes.longest)
    k_len = draw.choice([q_len, draw.randint(sizes.longest // 2 + 1, sizes.longest)])
    shapes = (q_len, sizes.heads), (k_len, kv_heads), (k_len, kv_heads)
    options = _options(draw, sizes, batch, features)

    def meaning(q, k, v):
        return _stacked([one_sequence(q[b], k[b], v[b], options, b) for b in range(batch)])

    return Call("flash_attn_func", [sizes.normal(batch, *x, grad=grad) for x in shapes], options, meaning)


def varlen(draw, sizes, features=(), grad=True):
    """The first sequence is long. Others may be empty, or have one token."""
    count, kv_heads = draw.randint(1, 5), draw.choice([sizes.heads // 2, sizes.heads])

    def offsets():
        others = [
            draw.choice([0, 1, *(draw.randint(2, sizes.longest) for _ in "abc")]) for _ in range(count - 1)
        ]
        return [0, *itertools.accumulate([draw.randint(sizes.longest // 2 + 1, sizes.longest), *others])]

    q_at = offsets()
    k_at = draw.choice([q_at, offsets()])
    options = _options(draw, sizes, count, features)
    options["cu_seqlens_q"] = sizes.integers(q_at)
    is_shared = k_at is q_at and draw.random() < 0.6
    options["cu_seqlens_k"] = options["cu_seqlens_q"] if is_shared else sizes.integers(k_at)
    q_used, k_used = ([b - a for a, b in itertools.pairwise(at)] for at in (q_at, k_at))
    options["max_seqlen_q"], options["max_seqlen_k"] = max(q_used), max(k_used)
    shapes = (q_at[-1], sizes.heads), (k_at[-1], kv_heads), (k_at[-1], kv_heads)
    qkv = [sizes.normal(*shape) for shape in shapes]
    if "used" in features:
        q_used, k_used = ([draw.randint(n // 2, n) for n in used] for used in (q_used, k_used))
        options["seqused_q"], options["seqused_k"] = sizes.integers(q_used), sizes.integers(k_used)
        for n in range(count):
            qkv[1][k_at[n] + k_used[n] : k_at[n + 1]] = qkv[2][k_at[n] + k_used[n] : k_at[n + 1]] = math.nan

    def meaning(q, k, v):
        out, lse = torch.zeros_like(q), q.new_full((sizes.heads, len(q)), -math.inf)
        for n in range(count):
            rows, keys = slice(q_at[n], q_at[n] + q_used[n]), slice(k_at[n], k_at[n] + k_used[n])
            out[rows], lse[:, rows] = one_sequence(q[rows], k[keys], v[keys], options, n)
        return out, lse

    return Call("flash_attn_varlen_func", [x.requires_grad_(grad) for x in qkv], options, meaning)


def with_nan_tail(call, tokens):
    """A `varlen` call in longer buffers, as from `torch.empty`."""
    qkv = [torch.cat([x.detach(), x.new_full((tokens, *x.shape[1:]), math.nan)]) for x in call.qkv]
    return call._replace(qkv=[x.requires_grad_(call.qkv[0].requires_grad) for x in qkv])


def _rotated(x, positions, angles, interleaved):
    """As a product of complex numbers."""
    half, x = angles.shape[1], x.clone()
    real = torch.arange(half) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else half)
    turned = torch.complex(x[..., real], x[..., imaginary]) * angles[positions][:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def cached(draw, sizes, features=(), q_len=None, table="block_table"):
    """The cache holds NaN wherever it is unused, as one from `torch.empty` may."""
    batch, kv_heads, page = draw.randint(1, 3), sizes.heads // 2, 16
    q_len, pages_each = q_len or draw.choice([1, 1, 3]), -(-sizes.longest // page)
    capacity, new = pages_each * page, draw.choice([0, 1, q_len])
    lengths = [draw.randint(1, capacity - new) for _ in range(batch)]
    starts, rows, storage = [0] * batch, list(range(batch)), draw.choice(["plain", "plain", "rows", "pages"])
    options = _options(draw, sizes, batch, features)
    if draw.random() < 0.2:
        lengths, options["cache_seqlens"] = lengths[:1] * batch, lengths[0]
    else:
        options["cache_seqlens"] = sizes.integers(lengths)
    if storage != "pages" and draw.random() < 0.4:
        starts = [draw.randint(0, length - 1) for length in lengths]
        options["cache_leftpad"] = sizes.integers(starts)
    if storage == "rows":
        rows = draw.sample(range(batch + 2), batch)
        options["cache_batch_idx"] = sizes.integers(rows)
    # Each token's place among all of the cache's.
    places = torch.tensor(rows)[:, None] * capacity + torch.arange(capacity)
    shape = batch + 2, capacity
    if storage == "pages":
        pages, shape = torch.randperm(batch * pages_each).view(batch, -1), (batch * pages_each, page)
        places = (pages[..., None] * page + torch.arange(page)).flatten(1)
        beyond = torch.arange(pages_each) * page >= torch.tensor(lengths)[:, None] + new
        options[table] = sizes.integers(pages.masked_fill(beyond, -1).tolist())
    caches = [torch.full_like(sizes.normal(*shape, kv_heads), math.nan) for _ in "kv"]
    for cache, b in itertools.product(caches, range(batch)):
        cache.flatten(0, 1)[places[b, starts[b] : lengths[b]]] = sizes.normal(
            lengths[b] - starts[b], kv_heads
        )
    angles = None
    if new:
        options["k"], options["v"] = sizes.normal(batch, new, kv_heads), sizes.normal(batch, new, kv_heads)
        if draw.random() < 0.5:
            turns = 6 * torch.rand(capacity + q_len, draw.choice([sizes.dim // 2, sizes.dim // 4]))
            cos, sin = (x.to(sizes.device, sizes.dtype) for x in (turns.cos(), turns.sin()))
            angles = torch.complex(cos.double(), sin.double())
            options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": draw.random() < 0.5}

    def of_row(b, q, k, v):
        k, v = (x.flatten(0, 1)[places[b, starts[b] : lengths[b]]] for x in (k, v))
        if new:
            new_k = options["k"][b].double()
            if angles is not None:
                moves = options["causal"] or options.get("window_size", (-1, -1)) != (-1, -1)
                q = _rotated(
                    q, lengths[b] + torch.arange(q_len) * moves, angles, options["rotary_interleaved"]
                )
                new_k = _rotated(new_k, lengths[b] + torch.arange(new), angles, options["rotary_interleaved"])
            k, v = torch.cat([k, new_k]), torch.cat([v, options["v"][b].double()])
        return one_sequence(q, k, v, options, b)

    def meaning(q, k, v):
        return _stacked([of_row(b, q[b], k, v) for b in range(batch)])

    return Call(
        "flash_attn_with_kvcache", [sizes.normal(batch, q_len, sizes.heads), *caches], options, meaning
    )
