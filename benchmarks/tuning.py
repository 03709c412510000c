"""After `tune`, how far is `auto` from the best provider on each named workload?

python benchmarks/tuning.py [--workloads all] [--out benchmarks/results/tuning.json]
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from attention_dispatch import tune
from attention_dispatch.bench import softmax, workloads
from attention_dispatch.bench.measure import first_calls
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import write_atomically
from attention_dispatch.utils.text import table
from attention_dispatch.utils.timing import time_alternately

PASSES = ("forward", "forward+backward")
PROVIDERS = ["native", "native_cudnn", "native_flash", "native_efficient", "triton"]
# A provider this much slower than the best, on one call, is not timed again.
HOPELESS = 1.3


def prepare(workload, providers, device):
    trial = softmax.prepare(workload, candidates.parse(["auto", *providers]), device, torch.bfloat16)
    return replace(trial, contenders=[one for one in trial.contenders if not one.baseline])


def compare(trial, passes, providers, path):
    """Tunes on one call of `auto`, then times it against every provider afresh."""
    with tune(path, providers=providers) as tuning:
        first_calls(replace(trial, contenders=trial.contenders[:1]), passes)
    steps, outcomes = first_calls(trial, passes)
    device = trial.grad_out.device
    rough = time_alternately(steps, device, rounds=1, calls=1)
    fastest = min(timing.ms for timing in rough.values())
    close = {
        name: step for name, step in steps.items() if name == "auto" or rough[name].ms < HOPELESS * fastest
    }
    ms = {
        name: timing.ms
        for name, timing in (rough | time_alternately(close, device, budget_s=0.12, rounds=9)).items()
    }
    auto_ms = ms.pop("auto")
    best = min(ms, key=ms.get)
    return {
        "workload": trial.workload,
        "passes": passes,
        "untuned": tuning.calls[0].untuned,
        "tuned": outcomes["auto"]["provider"],
        "best": best,
        "auto_over_best": round(auto_ms / ms[best], 3),
        "ms": {name: round(value, 4) for name, value in {"auto": auto_ms, **ms}.items()},
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", default=["all" if torch.cuda.is_available() else "small"])
    parser.add_argument("--providers", nargs="+", default=PROVIDERS)
    parser.add_argument("--out", help="also write the results to this JSON file")
    args = parser.parse_args(argv)
    device, rows = choose_device(None), []
    results = {
        "format": "attention-dispatch-tuning-check",
        "version": 1,
        "environment": str(describe(device)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads.named(args.workloads):
            trial = prepare(workload, args.providers, device)
            rows += [compare(trial, one, args.providers, Path(folder, "tuning.json")) for one in PASSES]
            if args.out:
                write_atomically(args.out, json.dumps({**results, "rows": rows}, indent=1) + "\n")
    columns = ("workload", "passes", "untuned", "tuned", "best", "auto_over_best")
    print(table(columns, [[str(row[column]) for column in columns] for row in rows]))
    return int(any(row["auto_over_best"] > 1.03 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
