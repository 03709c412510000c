"""Routing `F.scaled_dot_product_attention` through the dispatcher."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.compat.torch_names import sdpa
from attention_dispatch.dispatch.entry import attention_dispatch
from attention_dispatch.integrations import diffusers_backend, fast_path, replacement, transformers_attention
from attention_dispatch.scope import checkpointing
from attention_dispatch.scope.blocks import capture_choice
from attention_dispatch.scope.state import state
from attention_dispatch.utils import replacing
from attention_dispatch.utils.import_hooks import when_imported

_undo: ExitStack | None = None


def install(replace: str | Iterable[str] | None = None) -> None:
    """Route SDPA through the dispatcher, in every model of this process. Safe to repeat.

    `replace` is `"all"`, or some of `flash_attn`, `flash_attn_interface`, `xformers` and `sageattention`, in
    a list or separated by commas. Importing those names then gives our drop-ins. Later calls add to them.

    Under `auto`, `nn.MultiheadAttention` and `nn.Transformer` keep their inference fast path, which calls no
    SDPA. They leave it for any other provider, a provider on an inner layer, `checks`, tuning, `audit` or
    context parallelism. An encoder's padded positions are then not zero, as in training. Nested input stays
    on the fast path, as a fallback. With `need_weights=True`, the default of a bare `nn.MultiheadAttention`
    call, torch calls no SDPA.
    """
    global _undo
    libraries = replacement.parse(replace)
    checkpointing.bind_recomputes(capture_choice)
    if _undo is None:
        # Import hooks add to this stack long after we return.
        _undo = ExitStack()
        try:
            _prepare_libraries(_undo)
        except BaseException:
            uninstall()
            raise
    # On every call, as another library may have replaced it since.
    if F.scaled_dot_product_attention is not attention_dispatch:
        replacing.replace(_undo, F, "scaled_dot_product_attention", attention_dispatch)
    for name in libraries:
        replacement.replace_library(_undo, name)


def uninstall() -> None:
    """Undo `install`, except where another library has since put a patch of its own. Safe to repeat.

    It takes the name `"attention_dispatch"` out of transformers and diffusers. A model that still has it
    raises `KeyError` until it is set to another implementation, or `install` is called again.
    """
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()
    if F.scaled_dot_product_attention is attention_dispatch:  # It was assigned by hand.
        F.scaled_dot_product_attention = sdpa
    # A default that was set still holds for direct calls, whose recomputes must keep it.
    default = vars(state).get("default")
    if default is None or default.chain is None or default.chain.provider == "auto":
        checkpointing.release()


def _prepare_libraries(undo: ExitStack) -> None:
    with tolerating("torch.jit.script can't compile a call to SDPA after install()"):
        # TorchScript can't run the dispatcher, so scripted code keeps SDPA.
        undo.callback(torch.jit._builtins._get_builtin_table().pop, id(attention_dispatch), None)
        torch.jit._builtins._register_builtin(attention_dispatch, "aten::scaled_dot_product_attention")
    with tolerating("nn.Transformer's inference fast path goes round the chosen provider"):
        fast_path.is_switched_on()
        replacing.replace(undo, torch.backends.mha, "get_fastpath_enabled", fast_path.get_fastpath_enabled)
    when_imported(undo, "torch.nn.attention.bias", partial(_keep_causal_bias, undo))
    when_imported(undo, "torch._dynamo.trace_rules", partial(_trace_into_multi_head_attention, undo))
    when_imported(undo, "transformers.modeling_utils", partial(transformers_attention.register, undo))
    when_imported(undo, "diffusers.models.attention_dispatch", partial(diffusers_backend.register, undo))


def _keep_causal_bias(undo: ExitStack, module: Any) -> None:
    """CausalBias knows SDPA only as F's attribute: an earlier reference would read its storage as a mask."""
    original = module.CausalBias.__torch_function__.__func__

    def torch_function(cls: type, func: Any, *args: Any, **kwargs: Any) -> Any:
        is_sdpa = func is sdpa
        return original(cls, F.scaled_dot_product_attention if is_sdpa else func, *args, **kwargs)

    replacing.replace(undo, module.CausalBias, "__torch_function__", classmethod(torch_function))


@tolerating("a compiled nn.MultiheadAttention keeps the provider that it was first compiled under")
def _trace_into_multi_head_attention(undo: ExitStack, rules: Any) -> None:
    """Dynamo keeps this function whole, so neither its guards nor its disk cache would see the provider."""
    table, forget = rules.torch_non_c_binding_in_graph_functions, rules.get_torch_obj_rule_map.cache_clear
    ours = {
        "torch.nn.functional.multi_head_attention_forward": rules.UserFunctionVariable,
        # This part stays whole: Dynamo can't trace its message.
        "torch.nn.functional._check_key_padding_mask": rules.TorchInGraphFunctionVariable,
    }
    undo.callback(forget)
    for name, rule in ours.items():
        replacing.add(undo, table, name, rule)
    forget()
