"""Calls a provider as users do, and proves that it served them."""

from typing import Any

import torch

from attention_dispatch import attention_provider, explain, record
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.errors import UnsupportedCall


class Route:
    def __init__(self, provider: str, options: dict[str, Any]) -> None:
        self.provider, self._options = provider, options

    def decline(self, call: CaseCall, return_lse: bool = False) -> str | None:
        with self._block(), _autocast(call):
            return explain(*call.qkv, **call.arguments, return_lse=return_lse).declined.get(self.provider)

    def attend(self, call: CaseCall, return_lse: bool = False) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The provider's own (out, lse). Raises `UnsupportedCall` if it declines."""
        if reason := self.decline(call, return_lse):
            raise UnsupportedCall(reason)
        with self._block(), _autocast(call), record() as calls:
            result = call.function(*call.qkv, **call.arguments, return_lse=return_lse)
        if self.provider != "auto" and any(each.provider != self.provider for each in calls):
            raise Wrong("the call was accepted, but another provider served it")
        return result if return_lse else (result, None)

    def _block(self) -> attention_provider:
        return attention_provider(self.provider, fallback="error", checks=False, **self._options)


def _autocast(call: CaseCall) -> torch.autocast:
    return torch.autocast(call.device.type, call.value.dtype if call.autocast else None, call.autocast)
