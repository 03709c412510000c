"""Runs a test's body on every rank of a gloo world of real processes, which later tests use again."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import attention_dispatch

SETUPS = [(size, strategy) for size in (2, 3, 4) for strategy in ("ring", "ulysses")] + [(4, "hybrid")]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PATIENCE_S = 300
# Imported once, by the process that the ranks are forked from. Those that are missing are passed over.
_PRELOADED = [
    __name__,
    "torch._dynamo",
    "attention_dispatch.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "diffusers.models.transformers.transformer_wan",
    "torch.distributed.fsdp",
]
_worlds = {}


class World:
    def __init__(self, size, device="cpu", timeout_s=120):
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        context.set_forkserver_preload(_PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, os.path.join(self.folder.name, "store"), timeout_s, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def start(self, function, **arguments):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))

    def run(self, function, **arguments):
        """Each rank's result. The first failure closes the world, whose other ranks may be waiting."""
        self.start(function, **arguments)
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE_S)
                assert ready, "the ranks hang"
                failure, results[ready[0]] = ready[0].recv()
                if failure:
                    pytest.fail(f"rank {self.pipes.index(ready[0])}: {failure}", pytrace=False)
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.join()
        self.folder.cleanup()


def world(size, device="cpu"):
    if (size, device) not in _worlds or not _worlds[size, device].processes:
        if device != "cpu":
            close_all()  # Each process on a GPU holds much of its memory.
        _worlds[size, device] = World(size, device)
    return _worlds[size, device]


def close_all():
    while _worlds:
        _worlds.popitem()[1].close()


def on_ranks(test=None, *, size=None, device="cpu"):
    """Runs the test on `size` ranks, or on as many as its `size` parameter says."""
    if test is None:
        return functools.partial(on_ranks, size=size, device=device)

    @functools.wraps(test)
    def on_each_rank(**arguments):
        world(size or arguments["size"], device).run(test, **arguments)

    return on_each_rank


@functools.cache
def mesh(*shape, names=None, device="cpu"):
    return init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)


def mesh_for(strategy):
    return mesh(2, dist.get_world_size() // 2) if strategy == "hybrid" else mesh()


def _serve(rank, size, store, timeout_s, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    warnings.simplefilter("error", attention_dispatch.FallbackWarning)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            pipe.send((None, inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
        finally:
            attention_dispatch.uninstall()
