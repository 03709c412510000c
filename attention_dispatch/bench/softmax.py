"""Turns a workload into a trial of providers against SDPA."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from attention_dispatch import attention_dispatch, explain
from attention_dispatch.backends import native
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.patterns import PATTERNS
from attention_dispatch.bench.workloads import Workload
from attention_dispatch.conformance import reference
from attention_dispatch.conformance.candidates import Candidate


def prepare(
    workload: Workload,
    candidates: Sequence[Candidate],
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> Trial:
    """`dtype` is by default the workload's on a GPU, and float32 elsewhere."""
    dtype = dtype or (getattr(torch, workload.dtype) if device.type == "cuda" else torch.float32)
    normal = partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype
    )
    batch, heads, q_len, head_dim = workload.shape
    value_dim = workload.value_dim or head_dim
    shapes = (
        workload.shape,
        workload.key_shape,
        (*workload.key_shape[:3], value_dim),
        (batch, heads, q_len, value_dim),
    )
    query, key, value, grad_out = (
        normal(b, n, h, d).transpose(1, 2) if workload.everyday else normal(b, h, n, d)
        for b, h, n, d in shapes
    )
    k_len = key.shape[2]
    pattern = PATTERNS[workload.mask](batch, max(q_len, k_len), device) if workload.mask else None

    def keep_rows(rows: torch.Tensor) -> torch.Tensor | None:
        if pattern is None:
            return None
        b = torch.arange(batch, device=device).view(-1, 1, 1, 1)
        return pattern.keeps(b, rows.view(1, 1, -1, 1), torch.arange(k_len, device=device).view(1, 1, 1, -1))

    all_rows = torch.arange(q_len, device=device)
    common = {"enable_gqa": heads != key.shape[1], "dropout_p": workload.dropout_p}
    bias = normal(batch, heads, q_len, k_len) if workload.biased else None

    @cache  # Made at the first call: a dense mask that is too large then fails only those that take it.
    def dense() -> dict[str, Any]:
        if workload.mask == "causal":
            return {**common, "is_causal": True}
        return {**common, "attn_mask": keep_rows(all_rows) if bias is None else bias}

    # The original SDPA, even after install().
    contenders = [Contender("sdpa", lambda *qkv: native.sdpa(*qkv, **dense()), baseline=True)]
    arguments: Callable[[], dict[str, Any]] = dense
    if pattern is not None and workload.structured:
        from attention_dispatch.bench import flex_baseline  # Late: torch's compiler is slow to import.

        arguments = cache(lambda: {**common, "attn_mask": pattern.structured()})
        contenders.append(flex_baseline.contender(workload, pattern.keeps, device))
    contenders += [_provider(candidate, arguments) for candidate in candidates]

    pairs = 0.0
    for rows in all_rows.split(max(2**26 // (batch * k_len), 1)):
        keep = keep_rows(rows)
        share = 1.0 if keep is None else int(keep.count_nonzero()) / keep.numel()
        pairs += share * batch * len(rows) * k_len
    sampled = reference.sample_rows(q_len, device)
    mask_rows = keep_rows(sampled) if bias is None else bias[:, :, sampled]
    return Trial(
        workload=workload.name,
        description=f"{workload}, {str(dtype).removeprefix('torch.')}",
        shape=workload.shape,
        inputs=(query, key, value),
        grad_out=grad_out,
        forward_flops=2.0 * heads * (head_dim + value_dim) * pairs,
        contenders=contenders,
        error=(lambda *results: None)
        if workload.dropout_p
        else _judge(query, key, value, sampled, mask_rows),
        eager_and_graph=workload.everyday and device.type == "cuda",
    )


def _provider(candidate: Candidate, arguments: Callable[[], dict[str, Any]]) -> Contender:
    name = candidate.provider
    choice: dict[str, Any] = {"provider": name, "attention_kwargs": candidate.options or None}

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return attention_dispatch(query, key, value, **arguments(), **choice)

    def decline(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str | None:
        return explain(query, key, value, **arguments(), **choice).declined.get(name)

    if name == "auto":
        return Contender(candidate.label, attend)
    return Contender(candidate.label, attend, name, decline=decline)


def _judge(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: torch.Tensor, mask: torch.Tensor | None
) -> Callable[[torch.Tensor, torch.Tensor | None], float]:
    """Compares sampled rows of the output, or of the query's gradient, with float64."""

    @cache
    def expected(grad_out: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        q_rows = query[:, :, rows].double().requires_grad_(grad_out is not None)
        out, lse = reference.attention_by_head(q_rows, key, value, mask)
        if grad_out is not None:
            (out,) = torch.autograd.grad(out, q_rows, grad_out[:, :, rows].double())
        return out, lse.isfinite()

    def error(result: torch.Tensor, grad_out: torch.Tensor | None) -> float:
        # Rows with no key are padding, and SDPA's kernels fill them in different ways.
        right, has_keys = expected(grad_out)
        return reference.relative_error(result[:, :, rows][has_keys], right[has_keys])

    return error
