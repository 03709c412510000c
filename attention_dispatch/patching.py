"""Routing `F.scaled_dot_product_attention` through the dispatcher."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from attention_dispatch import checkpointing
from attention_dispatch.dispatch import attention_dispatch
from attention_dispatch.import_hooks import when_imported
from attention_dispatch.scope import bind

# Each is run by `install`, and puts on the stack whatever `uninstall` must do to take it back.
hooks: list[Callable[[ExitStack], None]] = []

_undo: ExitStack | None = None


def install() -> None:
    """Route SDPA through the dispatcher, in every model of this process. Safe to repeat."""
    global _undo
    if _undo is None:
        checkpointing.bind_recomputes(bind)
        # Import hooks add to this stack long after we return.
        undo = _undo = ExitStack()
        try:
            replace(undo, F, "scaled_dot_product_attention", attention_dispatch)
            for hook in (_keep_torch_working, *hooks):
                hook(undo)
        except BaseException:
            uninstall()
            raise
    F.scaled_dot_product_attention = attention_dispatch


def uninstall() -> None:
    """Undo `install`. Safe to repeat."""
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()
    if F.scaled_dot_product_attention is attention_dispatch:  # It was assigned by hand.
        F.scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a module or class until `uninstall`."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _keep_torch_working(undo: ExitStack) -> None:
    # TorchScript can't run the dispatcher, so scripted code keeps SDPA.
    torch.jit._builtins._register_builtin(attention_dispatch, "aten::scaled_dot_product_attention")
    # In inference, nn.MultiheadAttention and nn.Transformer would go round SDPA, and so round the choice.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    when_imported(undo, "torch.nn.attention.bias", partial(_keep_causal_bias, undo))
    when_imported(undo, "torch._dynamo.trace_rules", partial(_trace_into_multi_head_attention, undo))


def _keep_causal_bias(undo: ExitStack, module: Any) -> None:
    """CausalBias knows SDPA only as F's attribute: an earlier reference would read its storage as a mask."""
    original = module.CausalBias.__torch_function__.__func__

    def torch_function(cls: type, func: Any, *args: Any, **kwargs: Any) -> Any:
        is_sdpa = func is torch._C._nn.scaled_dot_product_attention
        return original(cls, F.scaled_dot_product_attention if is_sdpa else func, *args, **kwargs)

    replace(undo, module.CausalBias, "__torch_function__", classmethod(torch_function))


def _trace_into_multi_head_attention(undo: ExitStack, rules: Any) -> None:
    """Dynamo keeps this function whole, so neither its guards nor its disk cache would see the provider."""
    name, table = (
        "torch.nn.functional.multi_head_attention_forward",
        rules.torch_non_c_binding_in_graph_functions,
    )

    def set_rule(rule: type) -> None:
        table[name] = rule
        rules.get_torch_obj_rule_map.cache_clear()

    undo.callback(set_rule, table[name])
    set_rule(rules.UserFunctionVariable)
