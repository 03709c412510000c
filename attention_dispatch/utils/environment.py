"""The machine, the versions and the commit that a result file was measured with."""

import datetime
import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.aliasing import real_packages

_FLASH = ("flash-attn", "flash-attn-3", "fa3-fwd", "flash-attn-4")
_OTHER_LIBRARIES = ("xformers", "transformer-engine", "sageattention", "kernels", "fla-core")
_PACKAGES = ("attention-dispatch", "triton", *_FLASH, *_OTHER_LIBRARIES)
_CHECKOUT = Path(__file__).resolve().parents[2]
# Measuring rewrites these, and they change no figure.
_NOT_CODE = ("benchmarks/results", "docs", "*.md")


class Environment(BaseModel):
    """`commit` is this package's, and ends in "-dirty" if the code differed from it."""

    hardware: str
    versions: dict[str, str]
    date: datetime.date
    commit: str | None = None

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {v}" for name, v in self.versions.items())
        return f"{self.hardware}; {versions}" + (f"; commit {self.commit}" if self.commit else "")

    def __setstate__(self, state: dict[Any, Any]) -> None:
        state["__dict__"].setdefault("commit", None)  # A report pickled without one.
        super().__setstate__(state)


def describe(device: torch.device) -> Environment:
    """With the commit that ATTN_COMMIT names, as for a wheel or a copy, or else that of the checkout."""
    commit = os.environ.get("ATTN_COMMIT", "").strip() or commit_of(_CHECKOUT)
    return describe_machine(device).model_copy(update={"commit": commit})


def commit_of(root: Path) -> str | None:
    """None unless `root` is a clone of this project. A repository that merely holds the package is not."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "--git-dir=.git", "--work-tree=.", *words]
        return subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL).decode(errors="replace")

    try:
        if b'name = "attention-dispatch"' not in (root / "pyproject.toml").read_bytes().splitlines():
            return None
        changes = git("status", "--porcelain", "--", *(f":!{path}" for path in _NOT_CODE))
        return git("rev-parse", "--short=10", "HEAD").strip() + ("-dirty" if changes else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def describe_machine(device: torch.device) -> Environment:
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
