"""Runs one call on one provider, and compares what comes back with the reference."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attention_dispatch.conformance import reference
from attention_dispatch.conformance.calls import Case, CaseCall
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.conformance.route import Route

Errors = dict[str, float]


class Bounds(NamedTuple):
    """The most relative error of the output and of gradients, and the most RMS difference of the LSE."""

    out: float
    gradient: float
    lse: float


def bounds_for(case: Case, lossy: bool) -> Bounds:
    if lossy:
        return Bounds(case.lossy_bound, 1.6 * case.lossy_bound, 0.05)
    # Half-precision kernels sum in float32 and lose only a few roundings. Wider ones round at every step.
    unit = torch.finfo(case.dtype).eps * (1 if case.dtype.itemsize == 2 else 64) * case.slack
    return Bounds(unit, 2 * unit, unit)


# One bad row among thousands hardly moves the whole tensor's error, so rows get a looser bound of their own.
_ROW_SLACK = 6


class Results(NamedTuple):
    """`gradients` are by the input's name, and empty unless the case asks for them."""

    out: torch.Tensor
    lse: torch.Tensor | None
    gradients: dict[str, torch.Tensor]

    def clone(self) -> "Results":
        gradients = {name: gradient.clone() for name, gradient in self.gradients.items()}
        return Results(self.out.clone(), None if self.lse is None else self.lse.clone(), gradients)


@dataclass(frozen=True)
class Comparison:
    """A provider against float64, on one case."""

    route: Route
    case: Case
    lossy: bool

    @property
    def bounds(self) -> Bounds:
        return bounds_for(self.case, self.lossy)

    def compare(self, call: CaseCall) -> Errors:
        """Runs the call, and returns its errors. Raises `Wrong` at the first that is out of bounds."""
        before = Snapshot(call, self.case.huge)
        results = self.run(call)
        before.require_unchanged()
        return self.judge(call, results)

    def run(self, call: CaseCall) -> Results:
        """The forward, and the backward if the case has one. It never waits for the GPU."""
        leaves = {}
        if self.case.gradients:
            call.map_qkv(lambda x: x.detach())
            leaves = {name: tensor.requires_grad_() for name, tensor in _differentiable(call)}
        out, lse = self.route.attend(call, self.case.lse)
        _require_form("the output", out, call.out_shape, self.case.dtype)
        if self.case.lse:
            _require_form("the LSE", lse, call.out_shape[:-1], torch.float32, torch.float64)
        gradients = {}
        if leaves:
            outputs = [out] if lse is None else [out, lse]
            if not all(x.requires_grad for x in outputs):
                raise Wrong("the inputs need gradients, and a result has no backward")
            found = torch.autograd.grad(outputs, list(leaves.values()), call.upstream, allow_unused=True)
            gradients = dict(zip(leaves, found, strict=True))
            if missing := [name for name, gradient in gradients.items() if gradient is None]:
                raise Wrong(f"the gradient of {missing[0]} is missing")
        return Results(out.detach(), None if lse is None else lse.detach(), gradients)

    def judge(self, call: CaseCall, results: Results, excused: Mapping[str, torch.Tensor] = {}) -> Errors:
        """`excused` marks, by the input's name, the elements of its gradient that may be anything."""
        out, lse, gradients = results
        wide = {
            name: x.detach().double().requires_grad_()
            for name, x in _differentiable(call)
            if name in gradients
        }
        if self.case.huge:
            rows = reference.sample_rows(call.q_len, call.device)
            out = out[:, :, rows]
            expected = reference.attention_by_head(
                call.query[:, :, rows], call.key, call.value, call.visible(rows)
            )
        else:
            inputs: Any = call.meaning | {"query": call.query, "key": call.key, "value": call.value} | wide
            expected = reference.attention(**inputs, keep=call.visible())

        errors = {"out": self._output_error(out, *(x.detach() for x in expected))}
        if lse is not None:
            errors["lse"] = self._lse_error(lse, expected[1].detach())
        if gradients:
            upstream = [x.double() for x in call.upstream]
            right = torch.autograd.grad(expected[: len(upstream)], list(wide.values()), upstream)
            for name, right_gradient in zip(wide, right, strict=True):
                found = gradients[name]
                found = torch.where(excused[name], right_gradient, found) if name in excused else found
                errors |= self._gradient_error(name, found, right_gradient, expected[1].isneginf())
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

    def _gradient_error(
        self, name: str, gradient: torch.Tensor, expected: torch.Tensor, empty_rows: torch.Tensor
    ) -> Errors:
        what = f"the gradient of {name}"
        if not gradient.isfinite().all():
            raise Wrong(f"{what} is not finite")
        if name == "query" and gradient[empty_rows].ne(0).any():
            raise Wrong(f"{what} is not zero on a row with no key")
        # 8-bit kernels have to take the keys' offset off, and with it goes the cancellation.
        unjudged = self.case.saturating + (() if self.lossy else self.case.cancelling)
        if self.case.gradients == "finite" or name in unjudged:
            return {}
        error = reference.relative_error(gradient, expected)
        return {f"grad_{name}": _within(what, error, self.bounds.gradient)}


def worst(rounds: Iterable[Errors]) -> Errors:
    """The largest error of each kind."""
    errors: Errors = {}
    for one in rounds:
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in one.items()}
    return errors


class Snapshot:
    """A call's tensors as they were before it ran. Of a huge call, every 97th row."""

    def __init__(self, call: CaseCall, huge: bool) -> None:
        step = 97 if huge else 1
        self._watched = {name: x.detach()[..., ::step, :] for name, x in _differentiable(call) if x.dim() > 1}
        self._watched |= {name: x for name, x in call.arguments.items() if type(x) is torch.Tensor}
        self._copies = {name: x.detach().clone() for name, x in self._watched.items()}

    def require_unchanged(self) -> None:
        for name, tensor in self._watched.items():
            if not torch.equal(tensor, self._copies[name]):
                raise Wrong(f"the caller's {name} was overwritten")


def _differentiable(call: CaseCall) -> Iterator[tuple[str, torch.Tensor]]:
    yield from (("query", call.query), ("key", call.key), ("value", call.value))
    yield from ((name, call.meaning[name]) for name in ("bias", "sinks") if name in call.meaning)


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
