"""What the dispatcher costs the host: per call, at import and at a first step.

python benchmarks/overhead.py [--out benchmarks/results/overhead.json]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch

from attention_dispatch import attention_dispatch, attention_provider
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import write_atomically

IMPORT = (
    "import time, torch; t = time.perf_counter(); import attention_dispatch; print(time.perf_counter() - t)"
)
# Few enough that a GPU's launch queue never fills, which would count as host time.
CALLS = 50
ROUNDS = 41
SHAPES = (1, 8, 256, 128), (2, 12, 128, 64)
OURS = "auto", "triton", "fp8"
SDPA = torch.nn.functional.scaled_dot_product_attention
FIRST_STEP = """
import time, torch, attention_dispatch
qkv = [torch.randn(4, 16, 1000, 128, device="cuda").bfloat16().requires_grad_() for _ in range(3)]
keep = torch.rand(4, 1, 1000, 1000, device="cuda") > 0.2
def step(attend):
    start = time.perf_counter()
    attend(*qkv, keep).sum().backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start
step(lambda q, k, v, keep: q * k * v)  # torch's own first steps.
attention_dispatch.install()
first, second = (step(torch.nn.functional.scaled_dot_product_attention) for _ in range(2))
print(first - second)
"""


def microseconds(contenders):
    """The median host time of a call. Each contender is (block, function), and they take turns."""
    rounds = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):  # The first compiles.
        for name, (block, call) in contenders.items():
            with block:
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                rounds[name].append((time.perf_counter() - start) / CALLS * 1e6)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    return {name: round(statistics.median(times[1:]), 2) for name, times in rounds.items()}


def on_cpu():
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    contenders = {"sdpa": (nullcontext(), lambda: SDPA(q, k, v))}
    for name in ("native", "auto"):
        contenders[name] = attention_provider(name), lambda: attention_dispatch(q, k, v)
    return microseconds(contenders)


def on_gpu(shape):
    """By kind of call and contender. A backward stays on this thread: waking another is erratic."""
    qkv = torch.randn(3, *shape, device="cuda", dtype=torch.bfloat16).unbind()
    leaves, wide = [x.clone().requires_grad_() for x in qkv], [x.float() for x in qkv]
    keep = torch.rand(shape[0], 1, 1, shape[2], device="cuda") > 0.2
    kinds = {
        "forward": lambda attend: attend(*qkv),
        "forward, key mask": lambda attend: attend(*qkv, keep),
        "with backward": lambda attend: torch.autograd.grad(attend(*leaves), leaves, qkv[0]),
        "with backward, key mask": lambda attend: torch.autograd.grad(attend(*leaves, keep), leaves, qkv[0]),
        "float32, which auto gives to SDPA": lambda attend: attend(*wide),
    }
    times = {}
    for kind, call in kinds.items():
        contenders = {"sdpa": (nullcontext(), partial(call, SDPA))}
        for name in ("auto",) if kind.startswith("float32") else OURS:
            contenders[name] = block_for(name), partial(call, attention_dispatch)
        with torch.autograd.set_multithreading_enabled(False):
            times[kind] = microseconds(contenders)
    return times


def at_new_lengths():
    """Each call has a length that no call had before, or else the same as the one before."""
    lengths = itertools.count(3001)
    storage = torch.randn(3, 4 * 64 * 2**15, device="cuda", dtype=torch.bfloat16)
    keys = torch.rand(2**15, device="cuda") > 0.2

    def arguments(length, masked):
        """Queries stay short, or the GPU would set the pace."""
        q, k, v = (x[: 4 * length * 64].view(1, length, 4, 64).transpose(1, 2) for x in storage)
        return q[:, :, :128], k, v, keys[:length].view(1, 1, 1, -1) if masked else None

    def contender(name, masked, fresh):
        count = (ROUNDS + 1) * CALLS
        calls = (
            [arguments(next(lengths), masked) for _ in range(count)]
            if fresh
            else [arguments(3000, masked)] * count
        )
        return block_for(name), partial(lambda waiting: attention_dispatch(*next(waiting)), iter(calls))

    times = {}
    for masked in (False, True):
        for fresh in (False, True):
            kind = ("a new length" if fresh else "the same length") + (", key mask" if masked else "")
            times[kind] = microseconds({name: contender(name, masked, fresh) for name in ("triton", "auto")})
    return times


def block_for(name):
    return attention_provider(name, fallback="error", **({"min_seq": 0} if name == "fp8" else {}))


def stall_seconds():
    """What a masked training job's first step takes beyond its second, with nothing compiled yet."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", FIRST_STEP], os.environ | {"TRITON_CACHE_DIR": cache}
        return round(float(subprocess.check_output(command, env=environment)), 2)


def import_seconds():
    """In fresh processes, with torch imported already."""
    return round(
        statistics.median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)), 3
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", help="also write the results to this JSON file")
    args = parser.parse_args()
    device = choose_device(None)
    results = {"environment": str(describe(device)), "import_s": import_seconds(), "cpu_call_us": on_cpu()}
    if device.type == "cuda":
        results["gpu_call_host_us"] = {str(shape): on_gpu(shape) for shape in SHAPES}
        results["gpu_call_host_us"]["(1, 4, 128, 64) on keys of other lengths"] = at_new_lengths()
        results["first_step_stall_s"] = stall_seconds()
    text = json.dumps({"format": "attention-dispatch-overhead", "version": 2, **results}, indent=1) + "\n"
    print(text, end="")
    if args.out:
        write_atomically(args.out, text)


if __name__ == "__main__":
    main()
