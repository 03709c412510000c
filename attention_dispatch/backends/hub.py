"""Prebuilt kernels, loaded through `kernels` from the Hugging Face Hub or from a local folder."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from attention_dispatch.backends.flash import Flash2
from attention_dispatch.backends.flash_3 import Flash3
from attention_dispatch.backends.lowering.library import Library, installed_version
from attention_dispatch.backends.sage import Sage
from attention_dispatch.compat.tracing import constant
from attention_dispatch.request import Request

# A repository, its version or revision, and a local folder that is loaded instead.
Source = tuple[str, int | None, str | None, str | None]


class HubOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    kernel_path: str | None = None
    kernel_repository: str | None = None
    kernel_version: NonNegativeInt | None = None
    kernel_revision: str | None = Field(None, min_length=1)

    @field_validator("kernel_path", mode="before")
    @classmethod
    def _is_folder(cls, path: object) -> object:
        if not isinstance(path, (str, Path)):
            return path
        folder = Path(path).expanduser().resolve()
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder; pass the one that holds the kernel's build/")
        return str(folder)

    @model_validator(mode="after")
    def _names_one_kernel(self) -> "HubOptions":
        if self.kernel_version is not None and self.kernel_revision is not None:
            raise ValueError("kernel_version and kernel_revision each choose a build; pass only one")
        if self.kernel_repository is not None:
            if self.kernel_path is not None:
                raise ValueError("kernel_repository and kernel_path each name a kernel; pass only one")
            if self.kernel_version is None and self.kernel_revision is None:
                raise ValueError(
                    "kernel_repository has no pinned build; pass kernel_version or kernel_revision"
                )
        return self


@cache
def _load(repository: str, version: int | None, revision: str | None, path: str | None) -> Any:
    """The kernel's module, or why there is none. A failure is kept too: retrying could stall every call."""
    import kernels

    try:
        if path is None:
            return kernels.get_kernel(repository, version=version, revision=revision)
        return kernels.get_local_kernel(Path(path))
    except Exception as error:  # The network, the folder and the kernel's own import all raise their own.
        build = f"version {version}" if revision is None else f"revision {revision}"
        source = f"{build} of {repository}" if path is None else path
        fix = "set the option kernel_path to a folder with a build for this machine"
        return f"can't load {source} ({type(error).__name__}: {error}); {fix}"


@constant
def _problem(function: str, argument: str | None, *source: Any) -> str | None:
    return _misfit(function, argument, source)


@cache
def _misfit(function: str, argument: str | None, source: Source) -> str | None:
    """Forks differ from the pinned kernel, and any repository can be named."""
    loaded = _load(*source)
    if isinstance(loaded, str):
        return loaded
    if not hasattr(loaded, function):
        lacks = function
    elif argument is not None and argument not in inspect.signature(getattr(loaded, function)).parameters:
        lacks = f"argument {argument} in {function}"
    else:
        return None
    return f"{source[3] or source[0]} has no {lacks}; name another kernel, or use provider 'auto'"


class FromHub(Library):
    """Loads for the first call that it could serve, so listing the providers downloads nothing."""

    REPOSITORY: str
    PINNED_VERSION: int
    FUNCTION, LSE_ARGUMENT = "flash_attn_func", "return_attn_probs"
    INSTALL = "pip install kernels"
    DOWNLOADS = True
    TRACEABLE = False
    Options = HubOptions

    def version(self) -> str:
        from kernels import get_kernel  # noqa: F401

        return f"kernels {installed_version('kernels')}"

    def decline(self, request: Request, options: Any) -> str | None:
        argument = self.LSE_ARGUMENT if request.return_lse or request.sinks is not None else None
        return super().decline(request, options) or _problem(self.FUNCTION, argument, *self._source(options))

    def functions(self, options: Any) -> Any:
        return _load(*self._source(options))

    def _source(self, options: Any) -> Source:
        version, revision = options.kernel_version, options.kernel_revision
        if version is None and revision is None:
            version = self.PINNED_VERSION
        return options.kernel_repository or self.REPOSITORY, version, revision, options.kernel_path


# Each pin is the newer of those in diffusers 0.43 and transformers 5.27.
class FlashHub(FromHub, Flash2):
    REPOSITORY, PINNED_VERSION = "kernels-community/flash-attn2", 4


class Flash3Hub(FromHub, Flash3):
    REPOSITORY, PINNED_VERSION = "kernels-community/flash-attn3", 2


class SageHub(FromHub, Sage):
    REPOSITORY, PINNED_VERSION = "SageAttention/sage-attention", 3
    FUNCTION, LSE_ARGUMENT = "sageattn", "return_lse"
    GPUS = ((8, 0), (8, 9), (9, 0), (12, 0))


FLASH = FlashHub("flash_hub")
FLASH_3 = Flash3Hub("flash_3_hub")
SAGE = SageHub("sage_hub")
