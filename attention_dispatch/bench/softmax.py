"""Turns a workload into a trial of providers against SDPA."""

from collections.abc import Callable, Sequence
from functools import cache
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
    workload: Workload, candidates: Sequence[Candidate], device: torch.device, dtype: torch.dtype
) -> Trial:
    generator = torch.Generator(device).manual_seed(0)
    query, key, value, grad_out = (
        torch.randn(shape, generator=generator, device=device, dtype=dtype)
        for shape in (workload.shape, workload.key_shape, workload.key_shape, workload.shape)
    )
    batch, heads, q_len, head_dim = workload.shape
    k_len = key.shape[2]
    pattern = PATTERNS[workload.mask](batch, max(q_len, k_len), device) if workload.mask else None

    def keep_rows(rows: torch.Tensor) -> torch.Tensor | None:
        if pattern is None:
            return None
        b = torch.arange(batch, device=device).view(-1, 1, 1, 1)
        return pattern.keeps(b, rows.view(1, 1, -1, 1), torch.arange(k_len, device=device).view(1, 1, 1, -1))

    all_rows = torch.arange(q_len, device=device)
    gqa = {"enable_gqa": heads != key.shape[1]}

    @cache  # Made at the first call: a dense mask that is too large then fails only those that take it.
    def dense() -> dict[str, Any]:
        mask = {"is_causal": True} if workload.mask == "causal" else {"attn_mask": keep_rows(all_rows)}
        return {**gqa, **mask}

    # The original SDPA, even after install().
    contenders = [Contender("sdpa", lambda *qkv: native.sdpa(*qkv, **dense()), baseline=True)]
    arguments: Callable[[], dict[str, Any]] = dense
    if pattern is not None and workload.structured:
        from attention_dispatch.bench import flex_baseline  # Late: torch's compiler is slow to import.

        arguments = cache(lambda: {**gqa, "attn_mask": pattern.structured()})
        contenders.append(flex_baseline.contender(workload, pattern.keeps, device))
    contenders += [_provider(candidate, arguments) for candidate in candidates]

    pairs = 0.0
    for rows in all_rows.split(max(2**26 // (batch * k_len), 1)):
        keep = keep_rows(rows)
        share = 1.0 if keep is None else int(keep.count_nonzero()) / keep.numel()
        pairs += share * batch * len(rows) * k_len
    sampled = reference.sample_rows(q_len, device)
    return Trial(
        workload=workload.name,
        description=f"{workload}, {str(dtype).removeprefix('torch.')}",
        shape=workload.shape,
        inputs=(query, key, value),
        grad_out=grad_out,
        forward_flops=4.0 * heads * head_dim * pairs,
        contenders=contenders,
        error=_judge(query, key, value, sampled, keep_rows(sampled)),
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
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: torch.Tensor, keep: torch.Tensor | None
) -> Callable[[torch.Tensor, torch.Tensor | None], float]:
    """Compares sampled rows of the output, or of the query's gradient, with float64."""

    @cache
    def expected(grad_out: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        q_rows = query[:, :, rows].double().requires_grad_(grad_out is not None)
        out, lse = reference.attention_by_head(q_rows, key, value, keep)
        if grad_out is not None:
            (out,) = torch.autograd.grad(out, q_rows, grad_out[:, :, rows].double())
        return out, lse.isfinite()

    def error(result: torch.Tensor, grad_out: torch.Tensor | None) -> float:
        # Rows with no key are padding, and SDPA's kernels fill them in different ways.
        right, has_keys = expected(grad_out)
        return reference.relative_error(result[:, :, rows][has_keys], right[has_keys])

    return error
