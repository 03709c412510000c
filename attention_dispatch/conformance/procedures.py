"""The ways to run a case. Most only compare; the others check what one comparison can't show."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from attention_dispatch import attention_dispatch
from attention_dispatch.backends.native import sdpa
from attention_dispatch.conformance import edits, influence, reference, streams
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.comparison import Comparison, Errors, Snapshot, worst
from attention_dispatch.conformance.outcomes import Wrong

# Standard deviations. A fair generator strays this far once in 500 million tries.
_SIGMAS = 6


def compare(comparison: Comparison, device: torch.device) -> Errors:
    return worst(map(comparison.compare, comparison.case.calls(device)))


def dropout(comparison: Comparison, device: torch.device) -> Errors:
    """Reads the dropped weights off the output, tests their pattern, and gives it to the reference."""
    return worst(_dropout(comparison, call) for call in comparison.case.calls(device))


def _dropout(comparison: Comparison, call: CaseCall) -> Errors:
    p, before = call.arguments["dropout_p"], Snapshot(call, huge=False)
    results = comparison.run(call)
    kept = results.out != 0
    kept_again = comparison.route.attend(call)[0].detach() != 0
    before.require_unchanged()
    visible = torch.ones_like(kept).tril() if call.causal else torch.ones_like(kept)

    _require_share(~kept[visible], p, "of the weights were dropped")
    pairs = {"calls": (kept, kept_again, visible)}
    for dim, name in enumerate(("batch rows", "heads", "queries", "keys")):
        # Each even index against the next, so that the comparisons are independent.
        even = torch.arange(0, kept.shape[dim] - 1, 2, device=call.device)
        both = visible.index_select(dim, even) & visible.index_select(dim, even + 1)
        pairs[name] = kept.index_select(dim, even), kept.index_select(dim, even + 1), both
    for name, (first, second, both) in pairs.items():
        _require_share((first != second)[both], 2 * p * (1 - p), f"of the drops differ between two {name}")

    call.meaning["dropout_factors"] = kept.double() / (1 - p)
    return comparison.judge(call, results)


def _require_share(events: torch.Tensor, chance: float, what: str) -> None:
    share = events.double().mean().item()
    if abs(share - chance) > _SIGMAS * math.sqrt(chance * (1 - chance) / events.numel()):
        raise Wrong(f"{share:.1%} {what}, where {chance:.1%} should")


def halves(comparison: Comparison, device: torch.device) -> Errors:
    """Two halves of the keys, merged by their LSE, equal the whole. One batch row sees none of the second."""
    return worst(_halves(comparison, whole) for whole in comparison.case.calls(device))


def _halves(comparison: Comparison, whole: CaseCall) -> Errors:
    middle = whole.k_len // 2
    keep = torch.ones(whole.batch, 1, 1, whole.k_len, dtype=torch.bool, device=whole.device)
    keep[-1, ..., middle:] = False
    outs, lses = [], []
    for keys in (slice(middle), slice(middle, None)):
        half = replace(whole, key=whole.key[:, :, keys], value=whole.value[:, :, keys], arguments={})
        half.hide(keep[..., keys], keep[..., keys].clone())
        out, lse, _ = results = comparison.run(half)
        comparison.judge(half, results)
        assert lse is not None
        outs.append(out.double())
        lses.append(lse.double())
    merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
    error = reference.relative_error(
        merged, reference.attention(whole.query, whole.key, whole.value, keep=keep)[0]
    )
    if not error <= comparison.bounds.out:
        raise Wrong(f"the merged halves have error {error:.2g}; the bound is {comparison.bounds.out:.2g}")
    return {"out": error}


def long_sum(comparison: Comparison, device: torch.device) -> Errors:
    short, long = (
        comparison.compare(replace(comparison.case, k_len=k_len).build(device))["out"]
        for k_len in (4096, 131_072)
    )
    if long > 2 * short:
        raise Wrong(f"the error grows from {short:.2g} at 4,096 keys to {long:.2g} at 131,072")
    return {"out": long}


def fresh_masks(comparison: Comparison, device: torch.device) -> Errors:
    """Freed masks return at the same address, and `.data` hides a write: both would fool a cache."""
    call = comparison.case.build(device)
    i, j = call.indices()
    errors = []
    for step in range(21):
        keep = (i - j).abs() <= 15 * (step * 8 % 21)
        if step < 20:
            del call.arguments["attn_mask"]
            call.hide(keep, keep.clone())
        else:
            call.arguments["attn_mask"].data.copy_(keep)
            call.keep = keep
        errors.append(comparison.compare(call))
    return worst(errors)


def changing_mask_mod(comparison: Comparison, device: torch.device) -> Errors:
    """As in flex, a partial block asks `mask_mod` on every call, whatever that has come to read."""
    from torch.nn.attention.flex_attention import create_block_mask  # Late: it imports torch's compiler.

    call = comparison.case.build(device)
    i, j = call.indices()
    ids, reach = j[0] // 50, 30

    def mask_mod(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, k_idx: torch.Tensor) -> torch.Tensor:
        return (ids[q_idx] == ids[k_idx]) & (q_idx - k_idx <= reach)

    mask = create_block_mask(mask_mod, None, None, call.q_len, call.k_len, device)

    def compare_now() -> Errors:
        call.hide(mask_mod(i, i, i, j), mask)
        return comparison.compare(call)

    errors = [compare_now()]
    ids = j[0] // 20
    errors.append(compare_now())
    reach = 3
    errors.append(compare_now())
    ids.copy_(j[0] // 90)
    return worst([*errors, compare_now()])


def matmul_precision(comparison: Comparison, device: torch.device) -> Errors:
    """SDPA's fused kernels ignore this setting, and so does the reference, which is float64."""
    errors = []
    for precision in ("high", "highest"):
        with _matmul_precision(precision):
            try:
                errors.append(compare(comparison, device))
            except Wrong as error:
                raise Wrong(f"under matmul precision {precision!r}, {error}") from None
    return worst(errors)


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    backends: Any = torch.backends
    owners = backends.cuda.matmul, backends.mkldnn.matmul
    before, each_before = "highest", [owner.fp32_precision for owner in owners]
    with suppress(RuntimeError):  # torch refuses to say once a backend has been set by itself.
        before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
        for owner, own in zip(owners, each_before, strict=True):
            owner.fp32_precision = own


def alternating_gradients(comparison: Comparison, device: torch.device) -> Errors:
    """The output's gradient is contiguous and transposed in turn, which a cached plan may not notice."""
    calls = replace(comparison.case, rounds=2 * comparison.case.rounds).calls(device)
    for call in calls[1::2]:
        call.upstream[0] = edits.as_blhd(call.upstream[0])
    return worst(map(comparison.compare, calls))


def overflow(comparison: Comparison, device: torch.device) -> Errors:
    """Gradients near the end of float16's range are right wherever SDPA's are finite."""
    errors = []
    for call in comparison.case.calls(device):
        results = comparison.run(call)
        sdpas = torch.autograd.grad(sdpa(*call.qkv, **call.arguments), call.qkv, call.upstream)
        # Close to the end, one rounding decides, so that another kernel may overflow where SDPA does not.
        excused = {
            name: ~(gradient.abs() < torch.finfo(gradient.dtype).max / 2)
            for name, gradient in zip(results.gradients, sdpas, strict=True)
        }
        errors.append(comparison.judge(call, results, excused))
    return worst(errors)


def _attend_to_slices(*padded: torch.Tensor, **arguments: Any) -> Any:
    query, key, value = (x[..., 1:-7] for x in padded)
    return attention_dispatch(query, key, value, **arguments)


def compiled_slices(comparison: Comparison, device: torch.device) -> Errors:
    """Views that start at odd addresses, made inside a graph, where no check of its inputs sees them."""
    # A copy of the code, since Dynamo keeps eight graphs for a function and then runs it eagerly.
    function = FunctionType(_attend_to_slices.__code__.replace(), globals())
    # On a CPU, Inductor would need a C++ compiler, and no kernel there minds an address.
    compiled = torch.compile(
        function, backend="inductor" if device.type == "cuda" else "aot_eager", dynamic=False
    )
    calls = comparison.case.calls(device)
    for call in calls:
        call.function = lambda *qkv, **arguments: compiled(*(F.pad(x, (1, 7)) for x in qkv), **arguments)
    return worst(map(comparison.compare, calls))


def output_layout(comparison: Comparison, device: torch.device) -> Errors:
    """`auto` stands in for SDPA, so a view of SDPA's output must work on its own.

    SDPA's kernels differ among themselves, so a provider that is named may follow any of them.
    """
    errors = []
    for call in comparison.case.calls(device):
        results = comparison.run(call)
        errors.append(comparison.judge(call, results))
        layouts = _layouts(results.out)
        if not layouts:
            raise Wrong(f"the output has strides {results.out.stride()}, which no kernel of SDPA gives")
        if comparison.route.provider == "auto":
            sdpa_out = sdpa(*call.qkv, **call.arguments)
            if _layouts(sdpa_out) - layouts:
                raise Wrong(f"the output has strides {results.out.stride()}, and SDPA's {sdpa_out.stride()}")
    return worst(errors)


def _layouts(out: torch.Tensor) -> set[str]:
    return {name for name, x in (("bhld", out), ("blhd", out.transpose(1, 2))) if x.is_contiguous()}


def memory(comparison: Comparison, device: torch.device) -> Errors:
    call = comparison.case.build(device)
    errors = comparison.compare(call)  # First, since compilers take memory of their own.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    comparison.route.attend(call)
    extra = torch.cuda.max_memory_allocated(device) - before
    scores = call.query.nbytes // call.query.shape[-1] * call.k_len
    if extra > scores / 2:
        raise Wrong(f"took {extra / 2**20:.0f} MiB, which is of the order of all scores ({scores >> 20} MiB)")
    return errors


PROCEDURES: dict[str, Callable[[Comparison, torch.device], Errors]] = {
    procedure.__name__: procedure
    for procedure in (
        compare, dropout, halves, long_sum, fresh_masks, changing_mask_mod, matmul_precision,
        alternating_gradients, overflow, compiled_slices, output_layout, memory,
        influence.nan, influence.unseen, streams.side_stream, streams.cuda_graph,
    )
}  # fmt: skip
