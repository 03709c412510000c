"""`set_attention_backend("attention_dispatch")` in diffusers.

Its default backend calls SDPA, so `install` alone reaches that. This one also takes what SDPA can't.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.dispatch.entry import attention_dispatch
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.integrations import NAME
from attention_dispatch.utils.replacing import add


@tolerating(f"diffusers has no backend {NAME!r}, though its default one still dispatches")
def register(undo: ExitStack, library: Any) -> None:
    names, registry = library.AttentionBackendName, library._AttentionBackendRegistry
    member = _member(names)
    for table, key, value in (
        (names._member_map_, member.name, member),
        (names._value2member_map_, NAME, member),
        (registry._backends, member, attend),
        (registry._constraints, member, []),
        (registry._supported_arg_names, member, set(inspect.signature(attend).parameters)),
    ):
        add(undo, table, key, value)


@functools.cache  # Compiled graphs are tied to the member, and should outlive a second `install`.
def _member(names: Any) -> Any:
    """diffusers takes only members of its enum, and an enum has no public way to gain one."""
    member = str.__new__(names, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    return member


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: Callable[..., torch.Tensor] | None = None,
    _parallel_config: Any = None,
) -> Any:
    """The dispatcher in diffusers' layout, (batch, length, heads, dim). The LSE lacks only `dim`."""
    if _parallel_config is not None:
        raise UnsupportedCall(
            f"diffusers' own parallelism can't use the backend {NAME!r}; "
            "keep its 'native' backend, or use attention_dispatch.parallel"
        )
    # As in diffusers' default backend, a mask of this shape is one row of keys for each batch entry.
    if isinstance(attn_mask, torch.Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    result = attention_dispatch(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
        attn_mask, dropout_p, is_causal, scale, enable_gqa,
        softcap=softcap, sinks=sinks, score_mod=score_mod, return_lse=return_lse,
    )  # fmt: skip
    return (result[0].transpose(1, 2), result[1].transpose(1, 2)) if return_lse else result.transpose(1, 2)
