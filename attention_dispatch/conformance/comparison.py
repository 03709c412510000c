"""Runs one call on one provider, and compares what comes back with the reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.conformance import reference
from attention_dispatch.conformance.calls import Case, CaseCall
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.conformance.route import Route

Errors = dict[str, float]


# One bad row among thousands hardly moves the whole tensor's error, so rows get a looser bound of their own.
_ROW_SLACK = 6


class Results(NamedTuple):
    """`gradients` are by the input's name, and empty unless the case asks for them."""

    out: Tensor
    lse: Tensor | None
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Comparison:
    """A provider against float64, on one case."""

    route: Route
    case: Case
    lossy: bool
    device: torch.device

    @property
    def bound(self) -> float:
        """The most relative error of the output. Those of gradients and the LSE follow from it."""
        if self.lossy:
            return self.case.lossy_bound
        # Half-precision kernels sum in float32 and lose only a few roundings. Wider ones round at every step.
        dtype = self.case.dtype
        return torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 64) * self.case.slack

    def calls(self, rounds: int | None = None) -> list[CaseCall]:
        """One for each round. They are alive together, so that both their addresses and values differ."""
        return [self.case.build(self.device, seed) for seed in range(rounds or self.case.rounds)]

    def compare(self, call: CaseCall) -> Errors:
        """Runs the call, and returns its errors. Raises `Wrong` at the first that is out of bounds."""
        with inputs_unchanged(call, self.case.huge):
            results = self.run(call)
        return self.judge(call, results)

    def run(self, call: CaseCall) -> Results:
        """The forward, and the backward if the case has one. It never waits for the GPU."""
        leaves = {}
        if self.case.gradients:
            call.map_qkv(lambda x: x.detach())
            leaves = {name: tensor.requires_grad_() for name, tensor in _inputs(call).items()}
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

    def judge(self, call: CaseCall, results: Results, excused: Mapping[str, Tensor] = {}) -> Errors:
        """`excused` marks, by the input's name, the elements of its gradient that may be anything."""
        out, lse, gradients = results
        wide = {name: _inputs(call)[name].detach().double().requires_grad_() for name in gradients}
        if self.case.huge:
            rows = reference.sample_rows(call.q_len, call.device)
            out = out[:, :, rows]
            sampled = call.query[:, :, rows]
            expected = reference.attention_by_head(sampled, call.key, call.value, call.visible(rows))
        else:
            inputs: Any = call.meaning | _inputs(call) | wide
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

    def _output_error(self, out: Tensor, expected: Tensor, expected_lse: Tensor) -> float:
        if out[expected_lse.isneginf()].ne(0).any():
            raise Wrong("a row with no key is not zero")
        error = _within("the output", reference.relative_error(out, expected), self.bound)
        sizes = expected.norm(dim=-1)
        by_row = (out - expected).norm(dim=-1) / sizes.clamp_min(sizes.square().mean().sqrt() + 1e-30)
        _within("the output's worst row", by_row.max().item(), _ROW_SLACK * self.bound)
        return error

    def _lse_error(self, lse: Tensor, expected: Tensor) -> float:
        empty = expected.isneginf()
        if not lse[empty].isneginf().all():
            raise Wrong("the LSE of a row with no key is not -inf")
        error = torch.where(empty, 0, lse - expected).square().mean().sqrt().item()
        return _within("the LSE", error, 0.05 if self.lossy else self.bound)

    def _gradient_error(self, name: str, gradient: Tensor, expected: Tensor, empty_rows: Tensor) -> Errors:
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
        return {f"grad_{name}": _within(what, error, (1.6 if self.lossy else 2) * self.bound)}


@contextmanager
def inputs_unchanged(call: CaseCall, huge: bool = False) -> Iterator[None]:
    """Raises `Wrong` if the block writes to the call's tensors. Of a huge call, it checks every 97th row."""
    step = 97 if huge else 1
    watched = {name: x.detach()[..., ::step, :] for name, x in _inputs(call).items() if x.dim() > 1}
    watched |= {name: x for name, x in call.arguments.items() if type(x) is Tensor}
    copies = {name: x.detach().clone() for name, x in watched.items()}
    yield
    for name, tensor in watched.items():
        if not torch.equal(tensor, copies[name]):
            raise Wrong(f"the caller's {name} was overwritten")


def _inputs(call: CaseCall) -> dict[str, Tensor]:
    """Those that may have a gradient, by their names in the reference."""
    extras = {name: x for name, x in call.meaning.items() if name in ("bias", "sinks")}
    return {"query": call.query, "key": call.key, "value": call.value, **extras}


def _require_form(what: str, tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, Tensor):
        raise Wrong(f"{what} is {type(tensor).__name__}, not a tensor")
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise Wrong(f"{what} is {tuple(tensor.shape)} {tensor.dtype}, not {tuple(shape)} {dtypes[0]}")


def _within(what: str, error: float, bound: float) -> float:
    if not math.isfinite(error):
        raise Wrong(f"{what} is not finite")
    if error > bound:
        raise Wrong(f"{what} has error {error:.2g}; the bound is {bound:.2g}")
    return float(f"{error:.3g}")
