"""One SDPA-shaped function for every attention backend."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from attention_dispatch import integrations, masks, patching, plotting
from attention_dispatch.dispatch import attention_dispatch, explain
from attention_dispatch.errors import (
    AttentionError,
    FallbackWarning,
    InvalidArguments,
    ProviderUnavailable,
    UnknownProvider,
    UnsupportedCall,
)
from attention_dispatch.linear.dispatch import linear_attention
from attention_dispatch.modules import apply_provider
from attention_dispatch.patching import install, uninstall
from attention_dispatch.providers import AttentionProvider
from attention_dispatch.recording import record
from attention_dispatch.registry import available_providers, register_provider
from attention_dispatch.scope import attention_provider, bind, set_default_provider

__all__ = [
    "AttentionError",
    "AttentionProvider",
    "FallbackWarning",
    "InvalidArguments",
    "ProviderUnavailable",
    "UnknownProvider",
    "UnsupportedCall",
    "apply_provider",
    "attention_dispatch",
    "attention_provider",
    "available_providers",
    "bind",
    "explain",
    "install",
    "linear_attention",
    "masks",
    "parallel",
    "record",
    "register_provider",
    "set_default_provider",
    "uninstall",
]

masks.base.painters.append(plotting.paint)
patching.hooks.append(integrations.register)


def __getattr__(name: str) -> _ModuleType:
    if name == "parallel":  # On first use: it imports torch.distributed's tools, which are slow to load.
        return _importlib.import_module("attention_dispatch.parallel")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
