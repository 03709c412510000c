"""Every provider by name: built in, registered, or found through an entry point. Loaded on first use."""

import dataclasses
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from typing import Any

from attention_dispatch.errors import InvalidArguments, UnknownProvider
from attention_dispatch.request import Adapter
from attention_dispatch.utils.aliasing import real_packages
from attention_dispatch.utils.text import normalise_name, suggest

ENTRY_POINT_GROUP = "attention_dispatch.providers"
LINEAR_ONLY = "it has only linear attention; use provider 'auto'"


class AttentionProvider(str, Enum):
    """A built-in provider. Wherever a member is accepted, so is its name."""

    AUTO = "auto"
    NATIVE = "native"
    NATIVE_CUDNN = "native_cudnn"
    NATIVE_FLASH = "native_flash"
    NATIVE_EFFICIENT = "native_efficient"
    NATIVE_MATH = "native_math"
    FLEX = "flex"
    TRITON = "triton"
    FP8 = "fp8"
    FP8_EMULATED = "fp8_emulated"
    SPARSE = "sparse"
    FLASH = "flash"
    FLASH_VARLEN = "flash_varlen"
    FLASH_3 = "flash_3"
    FLASH_4 = "flash_4"
    FLASH_HUB = "flash_hub"
    FLASH_3_HUB = "flash_3_hub"
    SAGE_HUB = "sage_hub"
    XFORMERS = "xformers"
    TRANSFORMER_ENGINE = "transformer_engine"
    SAGE = "sage"
    SAGE_VARLEN = "sage_varlen"
    SAGE_QK_INT8_PV_FP16_TRITON = "sage_qk_int8_pv_fp16_triton"
    SAGE_QK_INT8_PV_FP16_CUDA = "sage_qk_int8_pv_fp16_cuda"
    SAGE_QK_INT8_PV_FP8_CUDA = "sage_qk_int8_pv_fp8_cuda"
    SAGE_QK_INT8_PV_FP8_CUDA_SM90 = "sage_qk_int8_pv_fp8_cuda_sm90"
    FLA = "fla"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "AttentionProvider | None":
        return cls.__members__.get(provider_name(value).upper()) if isinstance(value, str) else None


# An adapter is the module of backends/ with its provider's name, or else one of these objects.
_ADAPTER_OBJECTS = {
    AttentionProvider.FLASH: "flash:FLASH",
    AttentionProvider.FLASH_VARLEN: "flash:VARLEN",
    AttentionProvider.FLASH_3: "flash_3:FLASH_3",
    AttentionProvider.FLASH_4: "flash_4:FLASH_4",
    AttentionProvider.XFORMERS: "xformers:XFORMERS",
    AttentionProvider.TRANSFORMER_ENGINE: "transformer_engine:TRANSFORMER_ENGINE",
    AttentionProvider.FLA: "fla:FLA",
    AttentionProvider.FLASH_HUB: "hub:FLASH",
    AttentionProvider.FLASH_3_HUB: "hub:FLASH_3",
    AttentionProvider.SAGE_HUB: "hub:SAGE",
    AttentionProvider.SAGE: "sage:SAGE",
    AttentionProvider.SAGE_VARLEN: "sage:VARLEN",
    AttentionProvider.SAGE_QK_INT8_PV_FP16_TRITON: "sage:FP16_TRITON",
    AttentionProvider.SAGE_QK_INT8_PV_FP16_CUDA: "sage:FP16_CUDA",
    AttentionProvider.SAGE_QK_INT8_PV_FP8_CUDA: "sage:FP8_CUDA",
    AttentionProvider.SAGE_QK_INT8_PV_FP8_CUDA_SM90: "sage:FP8_CUDA_SM90",
}
_BUILT_IN = {
    member.value: f"attention_dispatch.backends.{_ADAPTER_OBJECTS.get(member, member.value)}"
    for member in AttentionProvider
} | {"auto": "attention_dispatch.auto.rules"}

# transformers', finetrainers' and diffusers' names, less their leading underscore.
ALIASES = {
    "sdpa": "native",
    "flash_varlen_hub": "flash_hub",
    "flash_varlen_3": "flash_3",
    "flash_3_varlen_hub": "flash_3_hub",
    "flash_4_hub": "flash_4",
}


def provider_name(name: str) -> str:
    """The canonical spelling of a provider's name or alias. It need not exist."""
    name = normalise_name(name).lstrip("_")
    return ALIASES.get(name, name)


def _fact(attribute: str, default: Any = False) -> Any:
    return property(lambda provider: getattr(provider.adapter, attribute, default))


@dataclasses.dataclass(frozen=True)
class Provider:
    """`problem` says why it can't be used here. `adapter` is None only if its own import failed."""

    name: str
    adapter: Any
    linear: Adapter[Any, Any] | None = None
    version: str | None = None
    problem: str | None = None

    install = _fact("INSTALL", None)
    lossy = _fact("LOSSY")
    # Running it may download a kernel, which only a user who names it has agreed to.
    downloads = _fact("DOWNLOADS")
    # It ships with the package. Where triton is missing it declines calls, and naming it is no error.
    bundled = _fact("BUNDLED")
    reference = _fact("REFERENCE")  # It is there to be compared with, and far too slow to race.
    transformable = _fact("TRANSFORMABLE")  # It runs under torch.func and forward-mode differentiation.
    # On a GPU, a new shape may cost it about 50 ms, as it does cuDNN.
    plans_each_shape = _fact("PLANS_EACH_SHAPE")

    @property
    def planned(self) -> bool:
        """Its `decline`, and its `plan` if any, read only a call's signature. So their answers are kept."""
        return self.name in _BUILT_IN and getattr(self.adapter, "PLANNED", False)


class _Declining:
    """Stands for the kind of attention that a plugin lacks, and has that plugin's other attributes."""

    def __init__(self, plugin: Any, reason: str) -> None:
        self._plugin, self._reason = plugin, reason

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)

    def decline(self, request: Any, options: Any) -> str:
        return self._reason


_registered: dict[str, Any] = {}
_loaded: dict[str, Provider] = {}

# Caches of loaded providers, held by the layers above, that `forget` empties.
dependent_caches: list[dict[Any, Any]] = []
# Called with the name after a registration, for those who hold a loaded provider outside any cache.
reloaders: list[Callable[[str], None]] = []


def register_provider(name: str, adapter: Any, *, replace: bool = False) -> None:
    """Add a provider under a new name.

    `adapter` is a module or object with `decline(request, options)` and `run(request, options)`, or its
    import path, `"package.module"` or `"package.module:attribute"`, which is imported on first use.
    Its `LINEAR` attribute, if any, is such an adapter for `linear_attention`, and may be all that it has.
    `replace=True` overwrites an earlier plugin of that name.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", provider_name(name)):
        raise InvalidArguments(f"{name!r} can't name a provider; use a letter, then letters, digits and '_'")
    name = provider_name(name)
    if name in _BUILT_IN:
        raise InvalidArguments(f"{name!r} is a built-in provider; choose another name")
    if not replace and _registered.get(name, adapter) != adapter:
        raise InvalidArguments(f"{name!r} is already registered; choose another name, or pass replace=True")
    if not isinstance(adapter, str):
        _checked(adapter)
    _registered[name] = adapter
    forget(name)
    for reload in reloaders:
        reload(name)


def available_providers() -> list[AttentionProvider | str]:
    """The providers whose packages are usable here: enum members, then the names of plugins."""
    usable = [name for name in names() if load(name).problem is None]
    return [AttentionProvider(name) if name in _BUILT_IN else name for name in usable]


def names() -> list[str]:
    """Every provider's canonical name, usable or not."""
    return list({**_BUILT_IN, **_entry_points(), **_registered})


def canonical(name: str) -> str:
    """The canonical name for a member, name or alias. Raises `UnknownProvider`."""
    if not isinstance(name, str):
        raise UnknownProvider(f"provider={name!r} is not a name; pass a string or an AttentionProvider")
    spelled = provider_name(name)
    if spelled in _BUILT_IN or spelled in _registered or spelled in _entry_points():
        return spelled
    raise UnknownProvider(f"unknown attention provider {name!r}; {suggest(spelled, names())}")


def load(name: str) -> Provider:
    """Import a provider's adapter and library, once. A failure is reported in `problem`, never raised."""
    name = canonical(name)
    if name not in _loaded:
        _loaded[name] = _import(name)
    return _loaded[name]


def forget(name: str | None = None) -> None:
    """Load one provider, or all, afresh on next use."""
    for stale in [name] if name else list(_loaded):
        _loaded.pop(stale, None)
    for cache in dependent_caches:
        cache.clear()


def linear_names() -> list[str]:
    """The providers that have linear attention, usable or not."""
    return [name for name in names() if find(name).linear is not None]


def _import(name: str) -> Provider:
    provider = find(name)
    if not hasattr(provider.adapter, "version"):
        return provider
    try:
        with nullcontext() if provider.bundled or provider.planned else real_packages():
            return dataclasses.replace(provider, version=str(provider.adapter.version()))
    except Exception as error:  # A broken wheel may raise anything.
        return dataclasses.replace(provider, problem=f"{type(error).__name__}: {error}")


def find(name: str) -> Provider:
    """The provider of this canonical name, with its adapter imported but not its library."""
    try:
        source = _BUILT_IN.get(name) or (_registered[name] if name in _registered else _entry_points()[name])
        adapter = _resolved(source)
        return Provider(name, adapter) if name == "auto" else Provider(name, *_checked(adapter))
    except Exception as error:
        return Provider(name, None, problem=f"{type(error).__name__}: {error}")


def _resolved(source: Any) -> Any:
    if not isinstance(source, str):
        return source
    # A plugin that got a drop-in in place of its library would call itself.
    with nullcontext() if source.startswith("attention_dispatch.") else real_packages():
        # Without a colon, resolve_name would swallow the import's own error.
        return pkgutil.resolve_name(source if ":" in source else f"{source}:")


def _checked(adapter: Any) -> tuple[Any, Any]:
    """The adapters for softmax and for linear attention. A fault in the second does not spoil the first."""
    source = getattr(adapter, "LINEAR", None) or None
    linear_only = source is not None and not hasattr(adapter, "decline") and not hasattr(adapter, "run")
    if not linear_only:
        _check_methods(adapter)
    if source is None:
        return adapter, None
    try:
        linear = _resolved(source)
        _check_methods(linear)
    except Exception as error:
        problem = f"LINEAR={source!r} can't be used ({type(error).__name__}: {error})"
        if linear_only:
            raise InvalidArguments(problem) from error
        return adapter, _Declining(adapter, problem)
    return _Declining(adapter, LINEAR_ONLY) if linear_only else adapter, linear


def _check_methods(adapter: Any) -> None:
    if isinstance(adapter, type) and inspect.isfunction(inspect.getattr_static(adapter, "run", None)):
        raise InvalidArguments(f"adapter {adapter!r} is a class; pass an instance of it")
    for method in ("decline", "run"):
        if not callable(getattr(adapter, method, None)):
            raise InvalidArguments(f"adapter {adapter!r} has no {method}(request, options); define it")


@functools.cache
def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points  # Late: only plugins and mistyped names need the scan.

    return {provider_name(point.name): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
