"""Attention calls on slices, judged against float64 on the whole sequence."""

import math
from contextlib import nullcontext

import torch
import torch.distributed as dist

from attention_dispatch import attention_dispatch, masks, parallel, record
from tests import reference
from tests.parallel.worlds import mesh_for, own_device

FLOAT32_ROUNDING = 20 * torch.finfo(torch.float32).eps


def positions(length, layout, lengths=None):
    """This rank's positions, worked out as the docs describe the layouts."""
    rank, size, everything = dist.get_rank(), dist.get_world_size(), torch.arange(length)
    if layout == "contiguous":
        return (everything.split(lengths) if lengths else everything.tensor_split(size))[rank]
    if lengths:
        chunks = everything.split([math.ceil(n / 2) for n in lengths] + [n // 2 for n in lengths[::-1]])
    else:
        chunks = everything.tensor_split(2 * size)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def summed(tensor):
    tensor = tensor.detach().double().to(own_device()).contiguous()
    dist.all_reduce(tensor)
    return tensor


def mask_case(name, batch, heads, q_len, k_len, device):
    """(arguments of the call, arguments of the reference)."""
    i, j = torch.arange(q_len, device=device)[:, None], torch.arange(k_len, device=device)
    keys = torch.rand(batch, k_len, device=device) < 0.7
    keys[:, : k_len // 2 + 1] = False  # Whole slices are hidden, and with is_causal whole rows.
    per_key = keys[:, None, None]
    ids = torch.stack([j * 3 // k_len, j % 2] * batch)[:batch]
    cuts = [0, k_len // 5, k_len // 2, k_len - 3]
    runs = torch.bucketize(j, torch.tensor(cuts, device=device), right=True)
    blocks = torch.rand(1, heads, -(-q_len // 16), -(-k_len // 16), device=device) < 0.5
    prefixes = torch.tensor([k_len // 3, 2] * batch, device=device)[:batch]

    def dense():
        keep = torch.rand(batch, heads, q_len, k_len, device=device) < 0.5
        keep[:, :, 3] = False
        return {"attn_mask": keep}, {"keep": keep}

    def bias():
        bias = torch.randn(1, heads, q_len, k_len, device=device).requires_grad_()
        return {"attn_mask": bias, "is_causal": True}, {"bias": bias, "causal": True}

    def sinks():
        sinks = torch.randn(heads, device=device).requires_grad_()
        shared = {"sinks": sinks, "softcap": 2.0, "scale": 0.3}
        return {**shared, "attn_mask": per_key, "is_causal": True}, {
            **shared,
            "keep": per_key,
            "causal": True,
        }

    def score_mod():
        slopes = torch.arange(heads, device=device)[:, None, None] / 50
        return {"score_mod": lambda s, b, h, q, k: s - h / 50 * (q - k).abs()}, {
            "bias": -slopes * (i - j).abs()
        }

    def structured(mask, keep):
        return {"attn_mask": mask}, {"keep": keep}

    return {
        "plain": lambda: ({}, {}),
        "causal": lambda: ({"is_causal": True}, {"causal": True}),
        "bottom_right": lambda: structured(masks.causal("bottom_right"), j <= i + k_len - q_len),
        "window": lambda: structured(masks.sliding_window(9, 2), (j >= i - 9) & (j <= i + 2)),
        "key_mask": lambda: ({"attn_mask": per_key}, {"keep": per_key}),
        "causal_padding": lambda: structured(masks.key_padding(keys) & masks.causal(), per_key & (j <= i)),
        "documents": lambda: structured(
            masks.documents(ids) & masks.causal(), (ids[:, None, :, None] == ids[:, None, None]) & (j <= i)
        ),
        "packed": lambda: structured(
            masks.packed(torch.tensor(cuts)), (runs[:, None] == runs) & (j < cuts[-1])
        ),
        "prefix_lm": lambda: structured(
            masks.prefix_lm(prefixes), (j < prefixes[:, None, None, None]) | (j <= i)
        ),
        "block_sparse": lambda: structured(masks.block_sparse(blocks, 16), blocks[:, :, i // 16, j // 16]),
        "dense": dense,
        "bias": bias,
        "sinks": sinks,
        "score_mod": score_mod,
    }[name]()


def errors_of(
    strategy,
    layout="contiguous",
    mask="plain",
    *,
    provider="auto",
    length=101,
    k_len=None,
    lengths=None,
    batch=2,
    heads=6,
    kv_heads=None,
    dims=(16, 16),
    prefix=0,
    whole_keys=False,
    lse=True,
    dtype=torch.float32,
    device="cpu",
    options=None,
    wrap=lambda attend: attend,
    recorded=True,
):
    """The relative errors of the whole result and its gradients, and the providers that ran on this rank."""
    k_len, kv_heads = k_len or length, kv_heads or heads
    shapes = [(length, heads, dims[0]), (k_len, kv_heads, dims[0]), (k_len, kv_heads, dims[1])]
    qkv = [torch.randn(batch, *shape).to(device, dtype).transpose(1, 2).requires_grad_() for shape in shapes]
    arguments, expected_arguments = mask_case(mask, batch, heads, length, k_len, device)
    trained = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    grad_out = torch.randn(batch, heads, length, dims[1]).to(device, dtype)
    grad_lse = torch.randn(batch, heads, length).to(device) * lse

    def loss(out, row_lse, rows):
        finite = torch.where(row_lse.isfinite(), row_lse, 0) if lse else 0
        return (out * grad_out[:, :, rows]).sum() + (finite * grad_lse[:, :, rows]).sum()

    def own(total):
        return torch.cat([torch.arange(prefix), prefix + positions(total - prefix, layout, lengths)]).to(
            device
        )

    rows, keys = own(length), slice(None) if whole_keys else own(k_len)
    slices = [x[:, :, index] for x, index in zip(qkv, (rows, keys, keys), strict=True)]
    before = [x.detach().clone() for x in slices]

    def attend(*slices):
        with parallel.CPAttention(whole="keys" if whole_keys else None, whole_prefix=prefix):
            return attention_dispatch(
                *slices,
                enable_gqa=True,
                provider=provider,
                attention_kwargs=options,
                return_lse=lse,
                **arguments,
            )

    block = parallel.context_parallel(mesh_for(strategy), strategy=strategy, layout=layout)
    with record() if recorded else nullcontext([]) as calls, block:
        result = wrap(attend)(*slices)
    out, row_lse = result if lse else (result, None)
    loss(out, row_lse, rows).backward()
    grads = [summed(x.grad) for x in qkv + trained]
    assert all(map(torch.equal, before, slices)) and out.dtype == dtype

    # Every rank's loss counts the prefix, so its rows count that many times.
    copies = torch.ones(length, device=device).index_fill(
        0, torch.arange(prefix, device=device), dist.get_world_size()
    )
    expected, expected_lse = reference.attention(*qkv, **expected_arguments)
    total = loss(expected * copies[:, None], expected_lse * copies, slice(None))
    expected_grads = torch.autograd.grad(total, qkv + trained)

    def whole(slice_):
        shape = (batch, heads, length, *slice_.shape[3:])
        return summed(slice_.new_zeros(shape).index_copy(2, rows, slice_)).to(device)

    errors = {"out": reference.relative_error(whole(out), expected * copies[:, None])}
    if lse:
        assert torch.equal(row_lse.isfinite(), expected_lse[:, :, rows].isfinite()), "empty rows differ"
        pair = (x.nan_to_num(math.nan, math.inf, 0) for x in (whole(row_lse), expected_lse * copies))
        errors["lse"] = reference.relative_error(*pair)
    for name, grad, wanted in zip(("dq", "dk", "dv", mask), grads, expected_grads, strict=False):
        errors[name] = reference.relative_error(grad.to(device), wanted)
    return errors, [call.provider for call in calls]


def check(*args, tolerance=FLOAT32_ROUNDING, **kwargs):
    errors, providers = errors_of(*args, **kwargs)
    assert all(error < tolerance for error in errors.values()), f"{args} {kwargs}: {errors}"
    return providers
