"""Calls a provider by the route that users' calls take, and proves that it served them.

`record()` would prove it too, but an observed call leaves the dispatcher's short paths.
"""

from typing import Any

import torch

from attention_dispatch import attention_provider, explain
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.request import Request
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.chains import resolve
from attention_dispatch.scope.state import state


class _Witness:
    """An adapter that notes when it has run."""

    def __init__(self, adapter: Any) -> None:
        self.adapter, self.has_run = adapter, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.adapter, name)

    def run(self, request: Request, options: Any) -> Any:
        self.has_run = True
        return self.adapter.run(request, options)


class Route:
    def __init__(self, provider: str, options: dict[str, Any]) -> None:
        self.provider, self._options = provider, options
        self._chain = resolve(provider, options)
        self._witness = None
        # Any provider may serve `auto`, and the shortcut calls torch's kernel with no adapter in between.
        if provider not in ("auto", "native"):
            (step,) = self._chain.steps
            self._witness = _Witness(step.adapter)
            self._chain = self._chain._replace(steps=(step._replace(adapter=self._witness),))

    def decline(self, call: CaseCall, return_lse: bool = False) -> str | None:
        with self._block(), _autocast(call):
            return explain(*call.qkv, **call.arguments, return_lse=return_lse).declined.get(self.provider)

    def attend(self, call: CaseCall, return_lse: bool = False) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The provider's own (out, lse). Raises `UnsupportedCall` if it declines."""
        if reason := self.decline(call, return_lse):
            raise UnsupportedCall(reason)
        if self._witness:
            self._witness.has_run = False
        with self._block(), _autocast(call):
            state.block = current()._replace(chain=self._chain)
            result = call.function(*call.qkv, **call.arguments, return_lse=return_lse)
        if self._witness and not self._witness.has_run:
            raise Wrong("the call was accepted, but another provider served it")
        return result if return_lse else (result, None)

    def _block(self) -> attention_provider:
        return attention_provider(self.provider, fallback="error", checks=False, **self._options)


def _autocast(call: CaseCall) -> torch.autocast:
    return torch.autocast(call.device.type, call.value.dtype if call.autocast else None, call.autocast)
