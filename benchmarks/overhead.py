"""What the dispatcher costs the host: per call, at import and at a first step.

python benchmarks/overhead.py --json benchmarks/results/overhead.json
"""

import argparse
import itertools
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
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.utils.environment import choose_device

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


def host_times(contenders):
    """The fields of each one's measurement. Each contender is (block, function), and they take turns."""
    rounds = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):  # The first compiles.
        for name, (block, call) in contenders.items():
            with block:
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                rounds[name].append((time.perf_counter() - start) / CALLS * 1e3)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    medians = {name: statistics.median(times[1:]) for name, times in rounds.items()}
    return {name: {"ms": ms, "host_us": 1e3 * ms} for name, ms in medians.items()}


def on_cpu(results):
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    contenders = {"sdpa": (nullcontext(), lambda: SDPA(q, k, v))}
    for name in ("native", "auto"):
        contenders[name] = attention_provider(name), lambda: attention_dispatch(q, k, v)
    results.add(
        "cpu", f"{tuple(q.shape)} on the CPU", host_times(contenders), shape=q.shape, passes="forward"
    )


def on_gpu(results, shape):
    """A backward stays on this thread: waking another is erratic. `auto` gives float32 to SDPA."""
    qkv = torch.randn(3, *shape, device="cuda", dtype=torch.bfloat16).unbind()
    leaves, wide = [x.clone().requires_grad_() for x in qkv], [x.float() for x in qkv]
    keep = torch.rand(shape[0], 1, 1, shape[2], device="cuda") > 0.2

    def trained(attend, *mask):
        return torch.autograd.grad(attend(*leaves, *mask), leaves, qkv[0])

    calls = {
        ("unmasked", "forward"): lambda attend: attend(*qkv),
        ("unmasked", "forward+backward"): trained,
        ("masked", "forward"): lambda attend: attend(*qkv, keep),
        ("masked", "forward+backward"): lambda attend: trained(attend, keep),
        ("float32", "forward"): lambda attend: attend(*wide),
    }
    for (kind, passes), call in calls.items():
        contenders = {"sdpa": (nullcontext(), partial(call, SDPA))}
        for name in ("auto",) if kind == "float32" else OURS:
            contenders[name] = block_for(name), partial(call, attention_dispatch)
        with torch.autograd.set_multithreading_enabled(False):
            fields = host_times(contenders)
        results.add(f"{kind}-{shape[2]}", f"{shape}, {kind}", fields, shape=shape, passes=passes)


def at_new_lengths(results):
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

    for masked, fresh in itertools.product((False, True), repeat=2):
        kind = ("new" if fresh else "same") + "-length" + ("-masked" if masked else "")
        fields = host_times({name: contender(name, masked, fresh) for name in ("triton", "auto")})
        results.add(kind, "(1, 4, 128, 64), on 3,000 keys or more", fields, passes="forward")


def block_for(name):
    return attention_provider(name, fallback="error", **({"min_seq": 0} if name == "fp8" else {}))


def stall_seconds():
    """What a masked training job's first step takes beyond its second, with nothing compiled yet."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", FIRST_STEP], os.environ | {"TRITON_CACHE_DIR": cache}
        return float(subprocess.check_output(command, env=environment))


def import_seconds():
    """In fresh processes, with torch imported already."""
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args, device = parser.parse_args(), choose_device(None)
    results = Results.of_script(device)
    results.add("import", "Importing the package, after torch", {"auto": {"ms": 1e3 * import_seconds()}})
    on_cpu(results)
    if device.type == "cuda":
        for shape in SHAPES:
            on_gpu(results, shape)
        at_new_lengths(results)
        description = "A masked training job's first step, with nothing compiled"
        results.add("first-step", description, {"auto": {"ms": 1e3 * stall_seconds()}})
    results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
