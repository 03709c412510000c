"""Runs a test's body on every rank of a world of real processes, which later tests use again.

They talk over gloo on the CPU, and over NCCL on GPUs.
"""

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
from attention_dispatch.parallel.comm import agreement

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
            arguments = (rank, size, os.path.join(self.folder.name, "store"), timeout_s, device, theirs)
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


def own_device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@functools.cache
def mesh(*shape, names=None):
    return init_device_mesh(own_device(), shape or (dist.get_world_size(),), mesh_dim_names=names)


def mesh_for(strategy):
    return mesh(2, dist.get_world_size() // 2) if strategy == "hybrid" else mesh()


def forget_calls():
    agreement._histories.clear()


def _take_a_gpu(rank, size):
    os.environ |= {"NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_IB_DISABLE": "1"}
    os.environ["GLOO_SOCKET_IFNAME"] = "none"  # So that opening a gloo group fails.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "500"  # The watchdog's pause before it ends a rank.
    if (
        torch.cuda.device_count() < size
    ):  # NCCL lets ranks share a GPU only if they seem to be on other hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _serve(rank, size, store, timeout_s, device, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if device == "cuda":
        _take_a_gpu(rank, size)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{store}", timeout, size, rank)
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
