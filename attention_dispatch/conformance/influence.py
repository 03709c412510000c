"""Which inputs may move a result: a NaN must, and a key that the row can't see must not."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from attention_dispatch.conformance import reference
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.comparison import Comparison, Errors, Results, worst
from attention_dispatch.conformance.outcomes import Skipped, Wrong

# Each has an edge inside a tile, whose scale the keys on both sides might share.
_SPANS = (slice(100, None), slice(100), slice(300, None))
_LOUDNESS = 30


def nan(comparison: Comparison, device: torch.device) -> Errors:
    """A NaN in the first head reaches its output and its gradients, where a training loop looks for it."""
    errors = []
    for call in comparison.case.calls(device):
        out, _, gradients = comparison.run(call)
        if not out[reference.attention(*call.qkv)[0].isnan()].isnan().all():
            raise Wrong("a NaN in the inputs is missing from the output")
        for name, gradient in gradients.items():
            if not gradient[:, 0].isnan().any():
                raise Wrong(f"a NaN in the inputs is missing from the gradient of {name}")
        others = replace(call, upstream=[x[:, 1:] for x in call.upstream])
        others.map_qkv(lambda x: x[:, 1:])
        gradients = {name: gradient[:, 1:] for name, gradient in gradients.items()}
        errors.append(comparison.judge(others, Results(out[:, 1:], None, gradients)))
    return worst(errors)


def unseen(comparison: Comparison, device: torch.device) -> Errors:
    """A row stays the same, bit for bit, when keys and values that it can't see are redrawn or scaled.

    A model in training can learn any leak. A lossy provider with no backward trains none, so it may share
    scales between keys: it must stay accurate when they are redrawn, and a leak then skips the case.
    """
    call = comparison.case.build(device)
    may_leak = comparison.lossy and not _trains(comparison, call)
    first = comparison.run(call)
    errors, leaks = [comparison.judge(call, first)], []
    for how, changed, blind in _changes(call):
        results = comparison.run(changed)
        if how == "redrawn":
            errors.append(comparison.judge(changed, results))
        if not results.out[blind].isfinite().all():
            raise Wrong(f"rows are not finite when keys that they can't see are {how}")
        if not torch.equal(results.out[blind], first.out[blind]):
            leaks.append((reference.relative_error(results.out[blind], first.out[blind].double()), how))
    if leaks:
        size, how = max(leaks)
        finding = f"rows move by {size:.2g} when keys that they can't see are {how}"
        raise (
            Skipped(f"{finding}; allowed only as it is lossy and can't train") if may_leak else Wrong(finding)
        )
    return worst(errors)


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


def _trains(comparison: Comparison, call: CaseCall) -> bool:
    training = replace(call)
    training.map_qkv(lambda x: x.detach().requires_grad_())
    return comparison.route.decline(training) is None
