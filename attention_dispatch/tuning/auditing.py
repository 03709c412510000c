"""`audit`: a lossy provider's error in each attention layer of a model."""

import statistics
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from attention_dispatch.compat.torch_names import graph_task_id
from attention_dispatch.dispatch.selection import decline
from attention_dispatch.errors import AttentionError
from attention_dispatch.request import Request
from attention_dispatch.scope import recording
from attention_dispatch.scope.blocks import attention_provider
from attention_dispatch.scope.chains import Chain, resolve
from attention_dispatch.scope.modules import require_module
from attention_dispatch.tuning.sample import Sample
from attention_dispatch.tuning.tuner import check_budget
from attention_dispatch.tuning.watching import running_modules, watching
from attention_dispatch.utils.text import table


class Audit:
    """What `audit` yields. It prints as a table, followed by the lines that keep the worst layers exact."""

    def __init__(self, chain: Chain, max_error: float, has_model: bool = True) -> None:
        self._chain, self._max_error, self._has_model = chain, max_error, has_model
        self._layers: dict[str, _Layer] = {}

    @property
    def errors(self) -> dict[str, float]:
        """The worst relative error of each layer that the provider served, by the module's dotted name."""
        return {name: max(layer.errors) for name, layer in self._layers.items() if layer.errors}

    @property
    def skipped(self) -> dict[str, float]:
        """The mean share of blocks that each layer skipped, under a provider that skips any."""
        return {
            name: statistics.fmean(layer.skipped) for name, layer in self._layers.items() if layer.skipped
        }

    @property
    def keep_exact(self) -> list[str]:
        """The layers over `max_error`, worst first."""
        errors = self.errors
        return sorted((name for name in errors if errors[name] > self._max_error), key=lambda x: -errors[x])

    @property
    def code(self) -> str:
        """Python that puts `model` on the provider, except for the layers of `keep_exact`."""
        options = "".join(f", {name}={value!r}" for name, value in self._chain.options)
        lines = [f"apply_provider(model, {self._chain.provider!r}{options})"]
        errors = self.errors
        for name in self.keep_exact:
            lines.append(f"apply_provider(model.get_submodule({name!r}), 'auto')  # error {errors[name]:.2g}")
        return "\n".join(lines)

    def __str__(self) -> str:
        rows = [layer.row(name, self._max_error) for name, layer in self._layers.items()]
        header: tuple[str, ...] = "layer", "calls", "mean error", "worst error", "note"
        if shares := self.skipped:
            cells = ["skipped", *(f"{shares[name]:.0%}" if name in shares else "-" for name in self._layers)]
            header, *rows = [
                (*row[:-1], cell, row[-1]) for row, cell in zip([header, *rows], cells, strict=True)
            ]
        listing = table(header, rows)
        if not self.errors:
            return f"{listing}\n\n{self._chain.provider!r} served no call, so no error was measured."
        over = f"{len(self.keep_exact)} of {len(self.errors)} layers are over {self._max_error:g}"
        return f"{listing}\n\n# {over}.\n{self.code}" if self._has_model else listing

    def _add(self, name: str, request: Request) -> None:
        layer = self._layers.setdefault(name, _Layer())
        layer.calls += 1
        for step in self._chain.steps:
            reason = "the chain went on to 'auto'" if step.name == "auto" else decline(step, request)
            if reason is None:
                layer.errors.append(Sample(request, False).without_dropout(False).error(step))
                if share_skipped := getattr(step.adapter, "share_skipped", None):
                    layer.skipped.append(share_skipped(request, step.options))
                return
            layer.declined = layer.declined or f"{step.name} declines: {reason}"


@dataclass
class _Layer:
    calls: int = 0
    errors: list[float] = field(default_factory=list)
    skipped: list[float] = field(default_factory=list)
    declined: str = ""

    def row(self, name: str, max_error: float) -> tuple[str, ...]:
        name = name or "(the model itself)"
        if not self.errors:
            return name, str(self.calls), "-", "-", self.declined
        note = "keep exact" if max(self.errors) > max_error else ""
        return name, str(self.calls), f"{statistics.fmean(self.errors):.4f}", f"{max(self.errors):.4f}", note


@contextmanager
def audit(
    model: torch.nn.Module, provider: str = "fp8", *, max_error: float = 0.05, **options: Any
) -> Iterator[Audit]:
    """Run `model` inside this block, then print the result to see what `provider` would cost each layer.

    The model itself runs exactly, so no layer is blamed for an earlier one's error. Layers whose relative
    error passes `max_error` are the ones to keep exact. Other keywords are the provider's options.

    A layer is the innermost module that was running at the call, and its error is that of the attention
    output. Calls outside `model` are left out, so a whole pipeline may run under `audit(pipe.transformer)`.
    What the block yields has:

    - `errors`: each layer's worst error, by its dotted name. Layers that the provider declined are absent.
    - `skipped`: under `sparse`, each layer's mean share of blocks skipped.
    - `keep_exact`: the layers over `max_error`, worst first.
    - `code`: the `apply_provider` lines that keep those exact.
    """
    require_module("audit", model)
    check_budget(max_error)
    report = Audit(resolve(provider, options), max_error)
    exactly = attention_provider("auto")

    def add(call: recording.Call, request: Request) -> None:
        if call.module is not None and graph_task_id() < 0:  # Not another model's call, nor a recompute.
            report._add(call.module, request)

    with watching(add, all_threads=False), recording.naming_modules(model), exactly:
        yield report
    if not report._layers:
        raise AttentionError(
            "the model made no attention call that reached the dispatcher; run it in the block"
        )


@contextmanager
def audit_every_model(
    provider: str, options: dict[str, str], max_error: float
) -> Iterator[dict[object, tuple[str, Audit]]]:
    """As `audit`, with a title and a report for each outermost module that runs, in any thread."""
    audits: dict[object, tuple[str, Audit]] = {}

    def add(call: recording.Call, request: Request) -> None:
        if graph_task_id() >= 0:
            return
        model, name = _running_layer() or (None, f"query {call.query_shape}")
        # By a weak reference: a pipeline frees one model to make room for the next.
        key = None if model is None else weakref.ref(model)
        if key not in audits:
            title = "Calls outside any module" if model is None else f"model: {type(model).__name__}"
            audits[key] = title, Audit(resolve(provider, options), max_error, model is not None)
        audits[key][1]._add(name, request)

    with watching(add, all_threads=True), attention_provider("auto"):
        yield audits
    if not audits:
        raise AttentionError("no attention call reached the dispatcher, so there is nothing to audit")


def _running_layer() -> tuple[torch.nn.Module, str] | None:
    """The outermost running module that holds the innermost one, and its name for that."""
    running = running_modules()
    found = ((x, name) for x in reversed(running) for name, part in x.named_modules() if part is running[0])
    return next(found, None)
