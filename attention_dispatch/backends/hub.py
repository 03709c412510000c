"""Prebuilt kernels, loaded through `kernels` from the Hugging Face Hub or from a local folder."""

from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator

from attention_dispatch.backends.flash import Flash2
from attention_dispatch.backends.flash_3 import Flash3
from attention_dispatch.backends.lowering.library import Library, installed_version
from attention_dispatch.backends.sage import Sage
from attention_dispatch.request import Request
from attention_dispatch.tracing import constant


class HubOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    kernel_path: str | None = None
    kernel_version: NonNegativeInt | None = None

    @field_validator("kernel_path", mode="before")
    @classmethod
    def _is_folder(cls, path: object) -> object:
        if not isinstance(path, (str, Path)):
            return path
        folder = Path(path).expanduser().resolve()
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder; pass the one that holds the kernel's build/")
        return str(folder)


@cache
def _load(repository: str, version: int, path: str | None) -> Any:
    """The kernel's module, or why there is none. A failure is kept too: retrying could stall every call."""
    import kernels

    try:
        if path is None:
            return kernels.get_kernel(repository, version=version)
        return kernels.get_local_kernel(Path(path))
    except Exception as error:  # The network, the folder and the kernel's own import all raise their own.
        source = f"version {version} of {repository}" if path is None else path
        fix = "set the option kernel_path to a folder with a build for this machine"
        return f"can't load {source} ({type(error).__name__}: {error}); {fix}"


@constant
def _problem(repository: str, version: int, path: str | None) -> str | None:
    loaded = _load(repository, version, path)
    return loaded if isinstance(loaded, str) else None


class FromHub(Library):
    """Loads for the first call that it could serve, so listing the providers downloads nothing."""

    REPOSITORY: str
    PINNED_VERSION: int
    INSTALL = "pip install kernels"
    DOWNLOADS = True
    TRACEABLE = False
    Options = HubOptions

    def version(self) -> str:
        from kernels import get_kernel  # noqa: F401

        return f"kernels {installed_version('kernels')}"

    def decline(self, request: Request, options: Any) -> str | None:
        return super().decline(request, options) or _problem(*self._source(options))

    def functions(self, options: Any) -> Any:
        return _load(*self._source(options))

    def _source(self, options: Any) -> tuple[str, int, str | None]:
        version = self.PINNED_VERSION if options.kernel_version is None else options.kernel_version
        return self.REPOSITORY, version, options.kernel_path


class FlashHub(FromHub, Flash2):
    REPOSITORY, PINNED_VERSION = "kernels-community/flash-attn2", 3


class Flash3Hub(FromHub, Flash3):
    REPOSITORY, PINNED_VERSION = "kernels-community/flash-attn3", 1


class SageHub(FromHub, Sage):
    REPOSITORY, PINNED_VERSION = "kernels-community/sage-attention", 2
    GPUS = ((8, 0), (8, 9), (9, 0), (12, 0))


FLASH = FlashHub("flash_hub")
FLASH_3 = Flash3Hub("flash_3_hub")
SAGE = SageHub("sage_hub")
