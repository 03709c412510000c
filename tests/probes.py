"""Providers whose results show which one ran, even in a compiled graph, and small models to run them in."""

import importlib
import os
import subprocess
import sys
import textwrap
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict

from attention_dispatch.backends import native_math
from attention_dispatch.request import DEFERRED, Result
from attention_dispatch.utils.timing import Timing
from tests.paths import ROOT


class Times:
    """Exact attention, multiplied by `factor` and by the option `gain`."""

    class Options(BaseModel):
        model_config = ConfigDict(frozen=True)
        gain: float = 1.0
        min_seq: int = 0
        mode: Literal["plain", "two_pass"] = "plain"

    def __init__(self, factor):
        self.factor = factor

    def decline(self, request, options):
        if request.q_len < options.min_seq:
            return DEFERRED
        return "can't honour softcap" if request.softcap is not None else None

    def run(self, request, options):
        out, lse = native_math.run(request, None)
        return Result(out * self.factor * options.gain, lse)


class Lossy:
    """Off by the option `noise`, and by ten times that on large values."""

    LOSSY = True

    class Options(BaseModel):
        noise: float = 0.01

    def decline(self, request, options):
        return None

    def run(self, request, options):
        out = native_math.run(request, None).out
        return Result(out * (1 + options.noise * torch.where(request.value.abs().max() > 100, 10, 1)))


class Picky:
    def decline(self, request, options):
        return f"head size {request.head_dim} is not to its taste"

    def run(self, request, options):
        raise AssertionError("a provider that declined was run")


class Broken(Picky):
    INSTALL = "pip install broken"

    def version(self):
        raise ImportError("undefined symbol: _ZN3c10")


PROBES = {"picky": Picky(), "broken": Broken(), **{f"times_{n}": Times(n) for n in range(1, 9)}}


def qkv(*shape, seed=0, **kwargs):
    generator = torch.Generator().manual_seed(seed)
    grad = kwargs.pop("requires_grad", False)
    return [
        torch.randn(shape or (2, 2, 5, 8), generator=generator).to(**kwargs).requires_grad_(grad)
        for _ in "qkv"
    ]


def use_planted_times(set_attribute, times):
    """Makes `tune` read milliseconds by provider from `times`, not from a clock. Any other takes 1."""

    def planted(runs, device, **effort):
        return {label: Timing(times.get(label.partition(":")[0], 1.0), [], None) for label in runs}

    set_attribute(importlib.import_module("attention_dispatch.tuning.race"), "time_alternately", planted)


def providers(calls):
    return [call.provider for call in calls]


class Layer(torch.nn.Module):
    """A model that knows nothing of the dispatcher. `factor` stands in for a probe, in a twin."""

    def __init__(self, width=16, factor=1):
        super().__init__()
        self.project = torch.nn.Linear(width, 3 * width)
        self.factor = factor

    def forward(self, x, is_causal=True):
        q, k, v = self.project(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal) * self.factor
        return x + out.transpose(1, 2).flatten(2).sin()


def stack(*factors):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Layer(factor=factor) for factor in factors))


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def run_python(code, **variables):
    """Runs `code` in a fresh interpreter, and returns what it printed."""
    root = str(ROOT)
    path = os.pathsep.join([*variables.pop("path", []), root, os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
