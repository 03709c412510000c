"""What the dispatcher costs the host: per call and at import.

python benchmarks/overhead.py [--out benchmarks/results/overhead.json]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

import torch

from attention_dispatch import attention_dispatch, attention_provider, explain, register_provider
from attention_dispatch.request import Result
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import write_atomically

IMPORT = (
    "import time, torch; t = time.perf_counter(); import attention_dispatch; print(time.perf_counter() - t)"
)
# Few enough that a GPU's launch queue never fills, which would count as host time.
CALLS = 50
ROUNDS = 41


class Idle:
    """A provider that does nothing, so that a call to it is the dispatcher's own share."""

    def decline(self, request, options):
        return None

    def run(self, request, options):
        return Result(request.query)


def microseconds(contenders):
    """The median host time of a call. Each contender is (block, function), and they take turns."""
    rounds = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, (block, call) in contenders.items():
            with block:
                start = time.perf_counter()
                for _ in range(CALLS):
                    call()
                rounds[name].append((time.perf_counter() - start) / CALLS * 1e6)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    return {name: round(statistics.median(times), 2) for name, times in rounds.items()}


def on_cpu():
    q, k, v = torch.randn(3, 1, 1, 4, 8)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    contenders = {"sdpa": (nullcontext(), lambda: sdpa(q, k, v))}
    for name in ("native", "auto", "idle"):
        contenders[name] = attention_provider(name), lambda: attention_dispatch(q, k, v)
    contenders["native, as provider="] = nullcontext(), lambda: attention_dispatch(q, k, v, provider="native")
    return microseconds(contenders)


def on_gpu():
    q, k, v = torch.randn(3, 1, 4, 2048, 128, device="cuda", dtype=torch.bfloat16)
    keep = torch.arange(2048, device="cuda").view(1, 1, 1, -1) >= 100
    sdpa = torch.nn.functional.scaled_dot_product_attention
    contenders = {"sdpa": (nullcontext(), lambda: sdpa(q, k, v))}
    for name in ("native", "auto", "idle", "triton", "fp8"):
        block = attention_provider(name, fallback="error", **({"min_seq": 0} if name == "fp8" else {}))
        for label, mask in ((name, None), (f"{name}, key mask", keep)):
            with block:
                if declined := explain(q, k, v, mask).declined:
                    print(f"{label} is left out: {declined[name]}", file=sys.stderr)
                    continue
                attention_dispatch(q, k, v, mask)  # Compiles.
            contenders[label] = block, lambda mask=mask: attention_dispatch(q, k, v, mask)
    return microseconds(contenders)


def import_seconds():
    """In fresh processes, with torch imported already."""
    return round(
        statistics.median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3)), 3
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", help="also write the results to this JSON file")
    args = parser.parse_args()
    register_provider("idle", Idle())
    device = choose_device(None)
    results = {"environment": str(describe(device)), "import_s": import_seconds(), "cpu_call_us": on_cpu()}
    if device.type == "cuda":
        results["gpu_call_host_us"] = on_gpu()
    text = json.dumps({"format": "attention-dispatch-overhead", "version": 1, **results}, indent=1) + "\n"
    print(text, end="")
    if args.out:
        write_atomically(args.out, text)


if __name__ == "__main__":
    main()
