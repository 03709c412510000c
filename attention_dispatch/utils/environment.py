"""The machine and the versions that a result file was measured with."""

import datetime
import importlib.metadata
import platform

import torch
from pydantic import BaseModel

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.aliasing import real_packages

_FLASH = ("flash-attn", "flash-attn-3", "fa3-fwd", "flash-attn-4")
_OTHER_LIBRARIES = ("xformers", "transformer-engine", "sageattention", "kernels", "fla-core")
_PACKAGES = ("attention-dispatch", "triton", *_FLASH, *_OTHER_LIBRARIES)


class Environment(BaseModel):
    hardware: str
    versions: dict[str, str]
    date: datetime.date

    def __str__(self) -> str:
        return f"{self.hardware}; " + ", ".join(f"{name} {v}" for name, v in self.versions.items())


def describe(device: torch.device) -> Environment:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
    with real_packages():  # A drop-in's version says nothing of what was measured.
        for name in _PACKAGES:
            for package in importlib.metadata.distributions(name=name):
                versions.setdefault(name, package.version)
    return Environment(hardware=hardware, versions=versions, date=datetime.date.today())


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or without a name the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if (cleaned := str(name).strip().lower()) not in present:
        raise InvalidArguments(f"device {str(name)!r} can't be measured here; use {' or '.join(present)}")
    return torch.device(cleaned)
