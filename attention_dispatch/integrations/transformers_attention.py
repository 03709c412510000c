"""`attn_implementation="attention_dispatch"` in transformers."""

import importlib.util
import inspect
import sys
import warnings
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from attention_dispatch import masks
from attention_dispatch.compat.probing import tolerating
from attention_dispatch.dispatch.entry import attention_dispatch
from attention_dispatch.errors import InvalidArguments, UnsupportedCall
from attention_dispatch.integrations import NAME, transformers_masks
from attention_dispatch.integrations.layer_mask import LayerMask
from attention_dispatch.masks.base import AllOf, Biased, Dense
from attention_dispatch.masks.kinds import Documents, Window
from attention_dispatch.masks.tensors import as_4d
from attention_dispatch.utils.replacing import add, replace

# Sparse models hand these to any implementation but their own two, in place of a mask.
_KEY_SELECTIONS = ("indices", "block_indices")


@tolerating(f"transformers has no attn_implementation {NAME!r}, though its 'sdpa' still dispatches")
def register(undo: ExitStack, modeling: Any) -> None:
    if importlib.util.find_spec("transformers.masking_utils") is None:
        return
    from transformers import masking_utils as masking

    # Older releases describe masks in other ways. Their SDPA models still dispatch.
    supported = "q_length" in inspect.signature(masking.sdpa_mask).parameters
    if supported:
        builders = masking.AttentionMaskInterface._global_mapping
        add(undo, modeling.AttentionInterface._global_mapping, NAME, attend)
        # Without a mask function under the same name, transformers builds no mask at all.
        add(undo, builders, NAME, transformers_masks.build_mask)
        transformers_masks.note_factories(undo, masking)

    settle = getattr(modeling.PreTrainedModel, "get_correct_attn_implementation", None)
    if settle is None:
        return

    @wraps(settle)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            if not supported:
                raise InvalidArguments(
                    f"attn_implementation={NAME!r} can't read the masks of transformers "
                    f"{sys.modules['transformers'].__version__}; pass 'sdpa', which dispatches after "
                    "install(), or upgrade to transformers 5.17 or later"
                )
            _check_model(model)
            _join_class_tables(undo, type(model))
        return settle(model, requested_attention, *args, **kwargs)

    replace(undo, modeling.PreTrainedModel, "get_correct_attn_implementation", checked)


def _check_model(model: Any) -> None:
    """transformers takes a registered name for any model, even one that would add our mask to its scores."""
    shipped: Any = [kind for kind in type(model).__mro__ if _is_shipped(kind)]
    if not shipped:
        return
    has_fused_form = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    if not (has_fused_form and shipped[0]._can_set_attn_implementation()):
        _refuse(f"{type(model).__name__} computes attention itself or has none", model._supports_sdpa)


def _join_class_tables(undo: ExitStack, model_class: type) -> None:
    """Some models look up their attention's class by our name, which would raise a bare KeyError."""
    for kind in model_class.__mro__:
        for name, table in list(getattr(sys.modules.get(kind.__module__), "__dict__", {}).items()):
            if not (name.endswith("ATTENTION_CLASSES") and isinstance(table, dict)) or NAME in table:
                continue
            # Those of transformers that pass `_check_model` are SAM's tower, which takes no mask.
            if _is_shipped(kind) and "sdpa" in table:
                add(undo, table, NAME, table["sdpa"])
            else:
                cause = f"{kind.__module__} picks its attention from {name}"
                add(undo, table, NAME, partial(_refuse, cause, "sdpa" in table))


def _is_shipped(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _refuse(cause: str, has_sdpa: bool, /, *layer_args: Any, **layer_kwargs: Any) -> NoReturn:
    fix = "'sdpa', which dispatches after install()" if has_sdpa else "'eager'"
    raise InvalidArguments(f"{cause}, so it can't use attn_implementation={NAME!r}; pass {fix}")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: LayerMask | masks.Mask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface. `sliding_window` and `position_ids` are in the mask already."""
    for name in _KEY_SELECTIONS:
        if kwargs.get(name) is not None:
            raise UnsupportedCall(
                f"{type(module).__name__} selects its keys with {name!r}, which {NAME!r} can't honour; "
                "pass attn_implementation='sdpa', which dispatches after install()"
            )
    if kwargs.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn(f"{NAME!r} returns no attention weights; use attn_implementation='eager'", stacklevel=2)

    mask = attention_mask.for_attention() if isinstance(attention_mask, LayerMask) else attention_mask
    causal = False
    if mask is None and query.shape[2] > 1:  # A lone query is the newest token, and sees every key.
        # `build_mask` drops no mask, so the model built none, as in Moshi. The layer's word is all there is.
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    elif isinstance(mask, Window) and _is_open_or_causal(mask):
        causal, mask = mask.right is not None, None  # The forms that go straight to torch's kernels.
    if kwargs.get("cu_seq_lens_q") is not None and not _has_documents(mask):
        runs = _runs(kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"), query.shape[0])
        mask = runs if mask is None else runs & mask
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)

    grouped = bool(query.shape[1] != key.shape[1])
    out = attention_dispatch(
        query, key, value, mask, dropout, causal, scaling, grouped, softcap=softcap, sinks=s_aux
    )
    return out.transpose(1, 2).contiguous(), None


def _is_open_or_causal(mask: Window) -> bool:
    return mask.left is None and (mask.right is None or (mask.right == 0 and not mask.bottom_right))


def _has_documents(mask: masks.Mask | torch.Tensor | None) -> bool:
    return isinstance(mask, masks.Mask) and any(isinstance(part, Documents) for part in AllOf.flatten(mask))


def _runs(offsets: torch.Tensor, key_offsets: torch.Tensor | None, batch: int) -> masks.Mask:
    if batch != 1:
        raise UnsupportedCall(f"cu_seq_lens_q came with a batch of {batch}; pack the documents into one row")
    return masks.packed(offsets, None if key_offsets is offsets else key_offsets)


def _with_bias(mask: masks.Mask | torch.Tensor | None, bias: torch.Tensor) -> masks.Mask | torch.Tensor:
    """`mask & bias` without its copy of the bias, which is as large as the scores."""
    if mask is None:
        return bias
    if isinstance(mask, torch.Tensor):
        if mask.is_floating_point():
            return mask + bias
        mask = Dense(as_4d(mask))
    return Biased.of(mask, as_4d(bias))
