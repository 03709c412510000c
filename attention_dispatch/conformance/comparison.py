"""Runs one call on one provider, and compares what comes back with the reference."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attention_dispatch import attention_dispatch, attention_provider, explain, record
from attention_dispatch.conformance import reference
from attention_dispatch.conformance.calls import Call, Case
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.errors import UnsupportedCall


class Bounds(NamedTuple):
    """The most relative error of the output and of gradients, and the most RMS difference of the LSE."""

    out: float
    gradient: float
    lse: float


def bounds_for(case: Case, lossy: bool) -> Bounds:
    if lossy:
        return Bounds(case.lossy_bound, 0.08, 0.05)
    # Half-precision kernels sum in float32 and lose only a few roundings. Wider ones round at every step.
    unit = torch.finfo(case.dtype).eps * (1 if case.dtype.itemsize == 2 else 64)
    return Bounds(unit, 2 * unit, unit)


# One bad row among thousands hardly moves the whole tensor's error, so rows get a looser bound of their own.
_ROW_SLACK = 6


@dataclass(frozen=True)
class Subject:
    """A provider under test, on one case."""

    provider: str
    options: dict[str, Any]
    case: Case
    bounds: Bounds

    def attend(self, call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The provider's own (out, lse). Raises `UnsupportedCall` if it declines."""
        qkv, arguments = (call.query, call.key, call.value), {**call.arguments, "return_lse": self.case.lse}
        # Any provider may serve `auto`, and record() would take it off the short path that users' calls take.
        watching = nullcontext(None) if self.provider == "auto" else record()
        with (
            attention_provider(self.provider, fallback="error", checks=False, **self.options),
            torch.autocast(call.device.type, self.case.dtype if call.autocast else None, call.autocast),
            watching as calls,
        ):
            if reason := explain(*qkv, **arguments).declined.get(self.provider):
                raise UnsupportedCall(reason)
            result = attention_dispatch(*qkv, **arguments)
        if calls is not None and (served := [one.provider for one in calls])[:1] != [self.provider]:
            raise Wrong(f"the call was accepted, but record() shows {served}")
        return result if self.case.lse else (result, None)

    def compare(self, call: Call) -> dict[str, float]:
        """Runs the call, and returns its errors. Raises `Wrong` at the first that is out of bounds."""
        return self.judge(call, *self.start(call))

    def start(self, call: Call) -> tuple["Snapshot", torch.Tensor, torch.Tensor | None]:
        if self.case.gradients:
            call.map_qkv(lambda x: x.detach())
            for _, tensor in _differentiable(call):
                tensor.requires_grad_()
        return Snapshot(call, self.case.huge), *self.attend(call)

    def judge(
        self, call: Call, before: "Snapshot", out: torch.Tensor, lse: torch.Tensor | None
    ) -> dict[str, float]:
        before.require_unchanged()
        _require_form("the output", out, (*call.query.shape[:-1], call.value.shape[-1]), self.case.dtype)
        if self.case.lse:
            _require_form("the LSE", lse, call.query.shape[:-1], torch.float32, torch.float64)

        wide = {
            name: x.detach().double().requires_grad_() for name, x in _differentiable(call) if x.requires_grad
        }
        if self.case.huge:
            rows = reference.sample_rows(call.q_len, call.device)
            out = out[:, :, rows]
            expected = reference.attention_by_head(
                call.query[:, :, rows], call.key, call.value, _keep(call, rows)
            )
        else:
            inputs: Any = call.meaning | {"query": call.query, "key": call.key, "value": call.value} | wide
            expected = reference.attention(**inputs, keep=_keep(call, call.indices()[0][:, 0]))

        errors = {"out": self._output_error(out.detach(), *(x.detach() for x in expected))}
        if lse is not None:
            errors["lse"] = self._lse_error(lse.detach(), expected[1].detach())
        if self.case.gradients:
            errors |= self._gradient_errors(call, (out, lse), wide, expected)
            before.require_unchanged()
        return errors

    def _output_error(self, out: torch.Tensor, expected: torch.Tensor, expected_lse: torch.Tensor) -> float:
        if out[expected_lse.isneginf()].ne(0).any():
            raise Wrong("a row with no key is not zero")
        error = _within("the output", reference.relative_error(out, expected), self.bounds.out)
        sizes = expected.norm(dim=-1)
        by_row = (out - expected).norm(dim=-1) / sizes.clamp_min(sizes.square().mean().sqrt() + 1e-30)
        _within("the output's worst row", by_row.max().item(), _ROW_SLACK * self.bounds.out)
        return error

    def _lse_error(self, lse: torch.Tensor, expected: torch.Tensor) -> float:
        empty = expected.isneginf()
        if not lse[empty].isneginf().all():
            raise Wrong("the LSE of a row with no key is not -inf")
        error = torch.where(empty, 0, lse - expected).square().mean().sqrt().item()
        return _within("the LSE", error, self.bounds.lse)

    def _gradient_errors(
        self,
        call: Call,
        results: tuple[torch.Tensor, torch.Tensor | None],
        wide: dict[str, torch.Tensor],
        expected: tuple[torch.Tensor, torch.Tensor],
    ) -> dict[str, float]:
        outputs = [x for x in results if x is not None]
        if not all(x.requires_grad for x in outputs):
            raise Wrong("the inputs need gradients, and a result has no backward")
        upstream = [call.normal(*x.shape).to(x.dtype) for x in outputs]
        if self.case.gradients == "sum":
            upstream[0] = upstream[0].new_ones(()).expand_as(upstream[0])
        leaves = dict(_differentiable(call))
        actual = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)
        right = torch.autograd.grad(
            expected[: len(outputs)], list(wide.values()), [x.double() for x in upstream]
        )
        errors = {}
        for name, gradient, right_gradient in zip(leaves, actual, right, strict=True):
            what = f"the gradient of {name}"
            if gradient is None or not gradient.isfinite().all():
                raise Wrong(f"{what} is {'missing' if gradient is None else 'not finite'}")
            if name == "query" and gradient[expected[1].isneginf()].ne(0).any():
                raise Wrong(f"{what} is not zero on a row with no key")
            if self.case.gradients != "finite":
                error = reference.relative_error(gradient, right_gradient)
                errors[f"grad_{name}"] = _within(what, error, self.bounds.gradient)
        return errors


class Snapshot:
    """A call's tensors as they were before it ran. Of a huge call, every 97th row."""

    def __init__(self, call: Call, huge: bool) -> None:
        step = 97 if huge else 1
        self._watched = {name: x[..., ::step, :] for name, x in _differentiable(call) if x.dim() > 1}
        self._watched |= {name: x for name, x in call.arguments.items() if type(x) is torch.Tensor}
        self._copies = {name: x.detach().clone() for name, x in self._watched.items()}

    def require_unchanged(self) -> None:
        for name, tensor in self._watched.items():
            if not torch.equal(tensor, self._copies[name]):
                raise Wrong(f"the caller's {name} was overwritten")


def _differentiable(call: Call) -> Iterator[tuple[str, torch.Tensor]]:
    yield from (("query", call.query), ("key", call.key), ("value", call.value))
    yield from ((name, call.meaning[name]) for name in ("bias", "sinks") if name in call.meaning)


def _keep(call: Call, rows: torch.Tensor) -> torch.Tensor | None:
    keep = call.keep if call.keep is None or call.keep.shape[-2] == 1 else call.keep[..., rows, :]
    if not call.causal:
        return keep
    earlier = call.indices()[1] <= rows[:, None]
    return earlier if keep is None else keep & earlier


def _require_form(
    what: str, tensor: torch.Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Wrong(f"{what} is {type(tensor).__name__}, not a tensor")
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise Wrong(f"{what} is {tuple(tensor.shape)} {tensor.dtype}, not {tuple(shape)} {dtypes[0]}")


def _within(what: str, error: float, bound: float) -> float:
    if not math.isfinite(error):
        raise Wrong(f"{what} is not finite")
    if error > bound:
        raise Wrong(f"{what} has error {error:.2g}; the bound is {bound:.2g}")
    return float(f"{error:.3g}")
