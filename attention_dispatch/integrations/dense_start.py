"""A lossy provider for a diffusers pipeline's later steps. The first ones set the composition."""

import math
from collections.abc import Iterator
from numbers import Real
from operator import length_hint
from typing import Any

import torch

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.blocks import attention_provider
from attention_dispatch.scope.modules import ProviderHandle, apply_provider

# A part's name, or a word of it, as in transformer_2 or unconditional_transformer.
_DENOISERS = {"transformer", "unet"}


class DenseStart:
    """Stands in for the pipeline's `progress_bar`, through which its loop reports each step.

    That happens outside the model, however it is compiled, and with any scheduler.
    """

    def __init__(self, pipe: Any, provider: str, share: float, options: dict[str, Any]) -> None:
        self._pipe, self._provider, self._share, self._options = pipe, provider, share, options
        self._replaced = vars(pipe).get("progress_bar")
        self._handles: list[ProviderHandle] = []
        self._removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        make_bar = self._replaced or type(self._pipe).progress_bar.__get__(self._pipe)
        bar = make_bar(*args, **kwargs)
        # A user's own bar may be the iterable itself, or do nothing.
        total = kwargs.get("total") or getattr(bar, "total", None) or length_hint(bar) or None
        return _Steps(bar, total, self)

    def remove(self) -> None:
        """Undo that `dense_start`. Safe to repeat."""
        self._removed = True
        self._stop()
        if vars(self._pipe).get("progress_bar") is self:
            del self._pipe.progress_bar
            if self._replaced is not None:
                self._pipe.progress_bar = self._replaced

    def _before_step(self, done: int, total: int | None) -> None:
        # Rounded first, since 0.07 * 100 is a little over 7.
        if self._removed or total is None or not math.ceil(round(self._share * total, 6)) <= done < total:
            self._stop()
        elif not self._handles:
            self._handles = [
                apply_provider(x, self._provider, **self._options) for x in _denoisers(self._pipe)
            ]

    def _stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class _Steps:
    """One generation's progress bar. It counts for itself, since a disabled one does not."""

    def __init__(self, bar: Any, total: int | None, start: DenseStart) -> None:
        self._bar = self._manager = bar
        self._total, self._start, self._done = total, start, 0
        start._before_step(0, total)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __enter__(self) -> "_Steps":
        entered = self._manager.__enter__()
        self._bar = self._manager if entered is None else entered
        return self

    def __exit__(self, *error: object) -> Any:
        self._start._stop()
        return self._manager.__exit__(*error)

    def close(self) -> None:
        self._start._stop()
        self._bar.close()

    def __iter__(self) -> Iterator[Any]:
        try:
            for done, step in enumerate(self._bar):
                self._start._before_step(done, self._total)
                yield step
        finally:
            self._start._stop()

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._done += args[0] if args else kwargs.get("n", 1)
        self._start._before_step(self._done, self._total)
        return self._bar.update(*args, **kwargs)


def _denoisers(pipe: Any) -> list[torch.nn.Module]:
    parts = [part for name, part in vars(pipe).items() if _DENOISERS & set(name.split("_"))]
    return [part for part in parts if isinstance(part, torch.nn.Module)]


def dense_start(pipe: Any, provider: str = "sparse", *, share: float = 0.2, **options: Any) -> DenseStart:
    """Run a diffusers pipeline's denoiser on `provider`, after the first `share` of each run's steps.

    Those steps, and the other parts, stay on the provider in force. Other keywords are as for
    `apply_provider`. It replaces the pipeline's earlier dense start, and the result's `remove()` undoes it.

    The denoiser is the pipeline's `transformer` or `unet`, and any second one. The steps are rounded up, and
    counted through the pipeline's `progress_bar`, even a disabled one. So a loop of your own needs
    `apply_provider` instead.
    """
    if not hasattr(type(pipe), "progress_bar") or not _denoisers(pipe):
        raise InvalidArguments(
            f"dense_start got a {type(pipe).__name__}; pass a diffusers pipeline with a transformer or unet"
        )
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1:
        raise InvalidArguments(f"share={share!r} is out of range; pass a share of the steps, from 0 to 1")
    attention_provider(provider, **options)._choice()  # A mistake is reported here, not some steps later.
    if isinstance(pipe.progress_bar, DenseStart):
        pipe.progress_bar.remove()
    pipe.progress_bar = start = DenseStart(pipe, provider, float(share), options)
    return start
