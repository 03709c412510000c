"""One SDPA-shaped function for every attention backend."""

import importlib as _importlib
import typing as _typing

from attention_dispatch import masks, plotting
from attention_dispatch.compat import pickles as _pickles
from attention_dispatch.dispatch.entry import attention_dispatch, explain
from attention_dispatch.errors import (
    AttentionError,
    FallbackWarning,
    InvalidArguments,
    ProviderUnavailable,
    UnknownProvider,
    UnsupportedCall,
)
from attention_dispatch.integrations.dense_start import dense_start
from attention_dispatch.integrations.patching import install, uninstall
from attention_dispatch.linear.dispatch import linear_attention
from attention_dispatch.registry import AttentionProvider, available_providers, register_provider
from attention_dispatch.scope.blocks import attention_provider, bind, set_default_provider
from attention_dispatch.scope.modules import apply_provider
from attention_dispatch.scope.recording import record

if _typing.TYPE_CHECKING:
    from attention_dispatch import parallel
    from attention_dispatch.tuning import audit, tune

__version__ = "0.1.0"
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
    "audit",
    "available_providers",
    "bind",
    "dense_start",
    "explain",
    "install",
    "linear_attention",
    "masks",
    "parallel",
    "record",
    "register_provider",
    "set_default_provider",
    "tune",
    "uninstall",
]

masks.base.painters.append(plotting.paint)
_pickles.restore_moved_names()


def __getattr__(name: str) -> _typing.Any:
    if name == "parallel":  # On first use: it imports torch.distributed's tools, which are slow to load.
        return _importlib.import_module("attention_dispatch.parallel")
    if name in ("audit", "tune"):  # On first use: they import pydantic.
        return getattr(_importlib.import_module("attention_dispatch.tuning"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
