"""One real call, cut loose from its model, for providers to be run and judged on."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from attention_dispatch.dispatch.execution import run_unmetered
from attention_dispatch.dispatch.selection import by_rules, decline_for_auto
from attention_dispatch.request import Prepared, Request
from attention_dispatch.scope.chains import Step

_INPUTS = ("query", "key", "value", "bias", "sinks")
# Where a row's every bias is -1e4 or less, providers round its scores differently. Its LSE gives it away.
_SWAMPED_LSE = -5e3


class Sample:
    """With `trains`, running it includes the backward pass, from a fixed random gradient."""

    def __init__(self, request: Request, trains: bool) -> None:
        self.trains = trains
        given = {name: x for name in _INPUTS if (x := getattr(request, name)) is not None}
        if request.sinks is not None:
            given["sinks"] = request.sinks.clone()  # FSDP frees a parameter's memory after its layer.
        inputs = {name: x.detach().requires_grad_(trains and x.requires_grad) for name, x in given.items()}
        self.request = replace(request, **inputs)  # type: ignore[arg-type]
        self._leaves = [x for x in inputs.values() if x.requires_grad]
        self._prepared: list[tuple[Step, Prepared | None]] = []

    def decline(self, step: Step) -> str | None:
        with torch.set_grad_enabled(self.trains):
            return decline_for_auto(step, self.request)

    def untuned(self) -> Step:
        with torch.set_grad_enabled(self.trains):
            return by_rules(self.request)

    def run(self, step: Step) -> list[torch.Tensor]:
        """The output, and then any gradients."""
        with torch.set_grad_enabled(self.trains):
            request, prepared = self.request, self._plan(step)
            out, _ = run_unmetered(step, request) if prepared is None else prepared.attend(*request.tensors)
        gradients = torch.autograd.grad(out, self._leaves, self._grad_out) if self.trains else ()
        return [out.detach(), *gradients]

    def _plan(self, step: Step) -> Prepared | None:
        """Made once, as for a model's repeated calls. Planning can take longer than a small call does."""
        for known, prepared in self._prepared:
            if known is step:
                return prepared
        prepared = step.prepare(self.request)
        self._prepared.append((step, prepared))
        return prepared

    def without_dropout(self, trains: bool) -> "Sample":
        """A sample that can be judged: providers draw different dropout masks."""
        with torch.enable_grad():
            return Sample(replace(self.request, dropout_p=0.0), trains)

    def error(self, step: Step) -> float:
        """The largest relative error, over output and gradients, against the exact provider of `auto`."""
        found, exact = self.run(step), list(self._exact)
        if self._resolved is not None:
            found[0], exact[0] = (torch.where(self._resolved, x, 0) for x in (found[0], exact[0]))
        return max(_relative_error(*pair) for pair in zip(found, exact, strict=True))

    @cached_property
    def _exact(self) -> list[torch.Tensor]:
        return self.run(self.untuned())

    @cached_property
    def _resolved(self) -> torch.Tensor | None:
        if self.request.bias is None:
            return None
        request = replace(self.request, dropout_p=0.0, return_lse=True)
        with torch.no_grad():
            lse = run_unmetered(by_rules(request), request)[1]
        assert lse is not None
        return lse[..., None] > _SWAMPED_LSE

    @cached_property
    def _grad_out(self) -> torch.Tensor:
        query = self.request.query
        shape, generator = (*query.shape[:3], self.request.value_dim), torch.Generator(query.device)
        grad = torch.randn(shape, generator=generator.manual_seed(0), device=query.device, dtype=query.dtype)
        return grad if self._resolved is None else grad * self._resolved


def _relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    wide = torch.promote_types(exact.dtype, torch.float32)
    error = ((found.to(wide) - exact).norm() / exact.norm(dtype=wide).clamp_min(1e-30)).item()
    return math.inf if math.isnan(error) else error
