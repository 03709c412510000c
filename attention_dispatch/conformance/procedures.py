"""The ways to run a case, each giving the errors of its rounds. Most cases only `compare`."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from attention_dispatch import attention_dispatch
from attention_dispatch.backends.native import sdpa
from attention_dispatch.conformance import edits, mask_edits, reference
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.comparison import Comparison, Errors, Results, inputs_unchanged
from attention_dispatch.conformance.outcomes import Skipped, Wrong
from attention_dispatch.utils.text import cause_of

# Standard deviations. A fair generator strays this far once in 500 million tries.
_SIGMAS = 6
# Each has an edge inside a tile, whose scale the keys on both sides might share.
_SPANS = (slice(100, None), slice(100), slice(300, None))
_LOUDNESS = 30


def compare(comparison: Comparison) -> Iterator[Errors]:
    return map(comparison.compare, comparison.calls())


def nan(comparison: Comparison) -> Iterator[Errors]:
    """A NaN in the first head reaches its output and its gradients, where a training loop looks for it."""
    for call in comparison.calls():
        out, _, gradients = comparison.run(call)
        if not out[reference.attention(*call.qkv)[0].isnan()].isnan().all():
            raise Wrong("a NaN in the inputs is missing from the output")
        for name, gradient in gradients.items():
            if not gradient[:, 0].isnan().any():
                raise Wrong(f"a NaN in the inputs is missing from the gradient of {name}")
        others = replace(call, upstream=[x[:, 1:] for x in call.upstream])
        others.map_qkv(lambda x: x[:, 1:])
        gradients = {name: gradient[:, 1:] for name, gradient in gradients.items()}
        yield comparison.judge(others, Results(out[:, 1:], None, gradients))


def unseen(comparison: Comparison) -> Iterator[Errors]:
    """A row stays the same, bit for bit, when keys and values that it can't see are redrawn or scaled.

    A model in training can learn any leak. A lossy provider with no backward trains none, so it may share
    scales between keys: it must stay accurate when they are redrawn, and a leak then skips the case.
    """
    (call,) = comparison.calls(1)
    training = replace(call)
    training.map_qkv(lambda x: x.detach().requires_grad_())
    may_leak = comparison.lossy and comparison.route.decline(training) is not None
    first, leaks = comparison.run(call), []
    yield comparison.judge(call, first)
    for how, changed, blind in _changes(call):
        results = comparison.run(changed)
        if how == "redrawn":
            yield comparison.judge(changed, results)
        if not results.out[blind].isfinite().all():
            raise Wrong(f"rows are not finite when keys that they can't see are {how}")
        if not torch.equal(results.out[blind], first.out[blind]):
            leaks.append((reference.relative_error(results.out[blind], first.out[blind].double()), how))
    if leaks:
        size, how = max(leaks)
        finding = f"rows move by {size:.2g} when keys that they can't see are {how}"
        if may_leak:
            raise Skipped(f"{finding}; allowed only as it is lossy and can't train")
        raise Wrong(finding)


def _changes(call: CaseCall) -> Iterator[tuple[str, CaseCall, torch.Tensor]]:
    """Each change in words, the changed call, and the rows that see nothing of it."""
    visible = call.visible()
    assert visible is not None
    for span in _SPANS:
        blind = (~visible[..., span].any(-1)).expand(call.out_shape[:-1])
        if not blind.any():
            continue
        for how in ("redrawn", f"scaled by {_LOUDNESS}"):
            key, value = call.key.detach().clone(), call.value.detach().clone()
            for part in (key[:, :, span], value[:, :, span]):
                part.copy_(call.normal(*part.shape) if how == "redrawn" else part * _LOUDNESS)
            yield how, replace(call, key=key, value=value), blind


def dropout(comparison: Comparison) -> Iterator[Errors]:
    """Reads the dropped weights off the output, tests their pattern, and gives it to the reference."""
    for call in comparison.calls():
        p = call.arguments["dropout_p"]
        with inputs_unchanged(call):
            results = comparison.run(call)
            kept = results.out != 0
            kept_again = comparison.route.attend(call)[0].detach() != 0
        visible = torch.ones_like(kept).tril() if call.causal else torch.ones_like(kept)

        _require_share(~kept[visible], p, "of the weights were dropped")
        pairs = {"calls": (kept, kept_again, visible)}
        for dim, name in enumerate(("batch rows", "heads", "queries", "keys")):
            # Each even index against the next, so that the comparisons are independent.
            even = torch.arange(0, kept.shape[dim] - 1, 2, device=call.device)
            both = visible.index_select(dim, even) & visible.index_select(dim, even + 1)
            pairs[name] = kept.index_select(dim, even), kept.index_select(dim, even + 1), both
        for name, (one, other, both) in pairs.items():
            _require_share((one != other)[both], 2 * p * (1 - p), f"of the drops differ between two {name}")

        call.meaning["dropout_factors"] = kept.double() / (1 - p)
        yield comparison.judge(call, results)


def _require_share(events: torch.Tensor, chance: float, what: str) -> None:
    share = events.double().mean().item()
    if abs(share - chance) > _SIGMAS * math.sqrt(chance * (1 - chance) / events.numel()):
        raise Wrong(f"{share:.1%} {what}, where {chance:.1%} should")


def halves(comparison: Comparison) -> Iterator[Errors]:
    """Two halves of the keys, merged by their LSE, equal the whole. One batch row sees none of the second."""
    for whole in comparison.calls():
        middle = whole.k_len // 2
        keep = mask_edits.keys_without(whole, (middle, None))
        outs, lses = [], []
        for keys in (slice(middle), slice(middle, None)):
            half = replace(whole, key=whole.key[:, :, keys], value=whole.value[:, :, keys], arguments={})
            half.hide(keep[..., keys])
            out, lse, _ = results = comparison.run(half)
            comparison.judge(half, results)
            assert lse is not None
            outs.append(out.double())
            lses.append(lse.double())
        merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
        error = reference.relative_error(merged, reference.attention(*whole.qkv, keep=keep)[0])
        if not error <= comparison.bound:
            raise Wrong(f"the merged halves have error {error:.2g}; the bound is {comparison.bound:.2g}")
        yield {"out": error}


def long_sum(comparison: Comparison) -> Iterator[Errors]:
    short, long = (
        comparison.compare(replace(comparison.case, k_len=k_len).build(comparison.device))["out"]
        for k_len in (4096, 131_072)
    )
    if long > 2 * short:
        raise Wrong(f"the error grows from {short:.2g} at 4,096 keys to {long:.2g} at 131,072")
    yield {"out": long}


def fresh_masks(comparison: Comparison) -> Iterator[Errors]:
    """Freed masks return at the same address, and `.data` hides a write: both would fool a cache."""
    (call,) = comparison.calls(1)
    i, j = call.indices()
    for step in range(21):
        keep = (i - j).abs() <= 15 * (step * 8 % 21)
        if step < 20:
            del call.arguments["attn_mask"]
            call.hide(keep)
        else:
            call.arguments["attn_mask"].data.copy_(keep)
            call.keep = keep
        yield comparison.compare(call)


def changing_mask_mod(comparison: Comparison) -> Iterator[Errors]:
    """As in flex, a partial block asks `mask_mod` on every call, whatever that has come to read."""
    from torch.nn.attention.flex_attention import create_block_mask  # Late: it imports torch's compiler.

    (call,) = comparison.calls(1)
    i, j = call.indices()
    ids, reach = j[0] // 50, 30

    def mask_mod(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, k_idx: torch.Tensor) -> torch.Tensor:
        return (ids[q_idx] == ids[k_idx]) & (q_idx - k_idx <= reach)

    mask = create_block_mask(mask_mod, None, None, call.q_len, call.k_len, call.device)

    def compare_now() -> Errors:
        call.hide(mask_mod(i, i, i, j), mask)
        return comparison.compare(call)

    yield compare_now()
    ids = j[0] // 20
    yield compare_now()
    reach = 3
    yield compare_now()
    ids.copy_(j[0] // 90)
    yield compare_now()


def matmul_precision(comparison: Comparison) -> Iterator[Errors]:
    """SDPA's fused kernels ignore this setting, and so does the reference, which is float64."""
    backends: Any = torch.backends
    owners = backends.cuda.matmul, backends.mkldnn.matmul
    before, each_before = "highest", [owner.fp32_precision for owner in owners]
    with suppress(RuntimeError):  # torch refuses to say once a backend has been set by itself.
        before = torch.get_float32_matmul_precision()
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            yield from compare(comparison)
    except Wrong as error:
        raise Wrong(f"under matmul precision {precision!r}, {error}") from None
    finally:
        torch.set_float32_matmul_precision(before)
        for owner, own in zip(owners, each_before, strict=True):
            owner.fp32_precision = own


def alternating_gradients(comparison: Comparison) -> Iterator[Errors]:
    """The output's gradient is contiguous and transposed in turn, which a cached plan may not notice."""
    calls = comparison.calls(2 * comparison.case.rounds)
    for call in calls[1::2]:
        call.upstream[0] = edits.as_blhd(call.upstream[0])
    return map(comparison.compare, calls)


def overflow(comparison: Comparison) -> Iterator[Errors]:
    """Gradients near the end of float16's range are right wherever SDPA's are finite."""
    for call in comparison.calls():
        results = comparison.run(call)
        sdpas = torch.autograd.grad(sdpa(*call.qkv, **call.arguments), call.qkv, call.upstream)
        # Close to the end, one rounding decides, so that another kernel may overflow where SDPA does not.
        excused = {
            name: ~(gradient.abs() < torch.finfo(gradient.dtype).max / 2)
            for name, gradient in zip(results.gradients, sdpas, strict=True)
        }
        yield comparison.judge(call, results, excused)


def _attend_to_slices(*padded: torch.Tensor, **arguments: Any) -> Any:
    query, key, value = (x[..., 1:-7] for x in padded)
    return attention_dispatch(query, key, value, **arguments)


def _negated(x: torch.Tensor) -> torch.Tensor:
    return -x


def compiled_slices(comparison: Comparison) -> Iterator[Errors]:
    """Views that start at odd addresses, made inside a graph, where no check of its inputs sees them."""
    # A copy of the code, since Dynamo keeps eight graphs for a function and then runs it eagerly.
    function = FunctionType(_attend_to_slices.__code__.replace(), globals())
    # On a CPU, Inductor would need a C++ compiler, and no kernel there minds an address.
    backend = "inductor" if comparison.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, backend=backend, dynamic=False)
    try:
        torch.compile(FunctionType(_negated.__code__.replace(), globals()), backend=backend)(
            torch.ones(2, device=comparison.device)
        )
    except RuntimeError as error:  # As with no C compiler, or a home that can't be written.
        raise Skipped(f"torch.compile does not work here ({cause_of(error)})") from error
    for call in comparison.calls():
        call.function = lambda *qkv, **arguments: compiled(*(F.pad(x, (1, 7)) for x in qkv), **arguments)
        yield comparison.compare(call)


def output_layout(comparison: Comparison) -> Iterator[Errors]:
    """`auto` stands in for SDPA, so a view of SDPA's output must work on its own.

    SDPA's kernels differ among themselves, so a provider that is named may follow any of them.
    """
    for call in comparison.calls():
        results = comparison.run(call)
        yield comparison.judge(call, results)
        layouts = _layouts(results.out)
        if not layouts:
            raise Wrong(f"the output has strides {results.out.stride()}, which no kernel of SDPA gives")
        if comparison.route.provider == "auto":
            sdpa_out = sdpa(*call.qkv, **call.arguments)
            if _layouts(sdpa_out) - layouts:
                raise Wrong(f"the output has strides {results.out.stride()}, and SDPA's {sdpa_out.stride()}")


def _layouts(out: torch.Tensor) -> set[str]:
    return {name for name, x in (("bhld", out), ("blhd", out.transpose(1, 2))) if x.is_contiguous()}


def memory(comparison: Comparison) -> Iterator[Errors]:
    (call,) = comparison.calls(1)
    yield comparison.compare(call)  # First, since compilers take memory of their own.
    torch.cuda.reset_peak_memory_stats(call.device)
    before = torch.cuda.memory_allocated(call.device)
    comparison.route.attend(call)
    extra = torch.cuda.max_memory_allocated(call.device) - before
    scores = call.query.nbytes // call.query.shape[-1] * call.k_len
    if extra > scores / 2:
        raise Wrong(f"took {extra / 2**20:.0f} MiB, which is of the order of all scores ({scores >> 20} MiB)")
