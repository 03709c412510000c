"""When nn.MultiheadAttention and nn.Transformer may take their inference fast path, which calls no SDPA.

Under the default provider they keep it, with its speed, its zeros for padding and its nested tensors.
"""

import sys
from typing import Any

import torch
from torch import nn

from attention_dispatch.dispatch.execution import chain_of
from attention_dispatch.dispatch.fallback import tell
from attention_dispatch.dispatch.selection import select_sdpa
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.modules import has_own_choice
from attention_dispatch.scope.state import state

_ASKERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def get_fastpath_enabled() -> bool:
    """Stands in for torch's function. TorchScript compiles only the last line, as it does there."""
    if not torch.jit.is_scripting():
        return is_switched_on() and _may_skip_dispatcher()
    return True


def is_switched_on() -> bool:
    return torch.backends.mha._is_fastpath_enabled


def _may_skip_dispatcher() -> bool:
    if torch.compiler.is_dynamo_compiling():
        # A trace can't tell which module asks, and so which of its parts have a choice of their own.
        return not (_is_wanted() or state.has_layer_choices)
    # torch passes no arguments, and a wrapper round its `forward` would not compile under TorchScript.
    asker: dict[str, Any] = sys._getframe(2).f_locals
    module = asker.get("self")
    if not isinstance(module, _ASKERS):
        return True  # Code that saves the setting, to put it back later, must get the setting itself.
    tokens = asker.get("src", asker.get("query"))
    if isinstance(tokens, torch.Tensor) and tokens.is_nested and state.interceptor is None:
        # Only the fast path takes these, so a named provider falls back, as it does for SDPA's.
        tell(select_sdpa("nested tensors", chain_of(current())), current().fallback)
        return True
    if _is_wanted():
        return False
    parts = (part for child in module.children() for part in child.modules())
    return not (state.has_layer_choices and any(map(has_own_choice, parts)))


def _is_wanted() -> bool:
    """Whether the user has asked for something that only the dispatcher gives."""
    choice = current()
    return (
        chain_of(choice).steps[0].name != "auto"
        or choice.checks
        or state.interceptor is not None
        or state.measuring > 0
        or state.tuning is not None
    )
