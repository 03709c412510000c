"""Times `auto` on calls drawn at random, to check its rules between and beyond the everyday ones.

python benchmarks/drawn_calls.py [ARGUMENTS OF bench]
"""

import random
import sys

from attention_dispatch import cli
from attention_dispatch.bench.results import script_command
from attention_dispatch.bench.workloads import GROUPS, WORKLOADS, Workload

COUNT, MOST_TOKENS, MOST_SCORES = 32, 2**15, 2**29


def drawn(seed):
    draw = random.Random(seed)
    dim = draw.choice([32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 256, 512])
    heads, group = draw.choice([(8, 1), (12, 1), (16, 2), (32, 4)])
    k_len = round(2 ** draw.uniform(4, 12.5))
    q_len = draw.choice([k_len, k_len, k_len, draw.randint(1, 16), round(2 ** draw.uniform(6, 12))])
    most = min(MOST_TOKENS // max(q_len, k_len), MOST_SCORES // (heads * q_len * k_len))
    batch = round(max(most, 1) ** draw.random())
    kind = draw.choice([None, None, "ragged", "causal" if q_len == k_len else "left-ragged", "bias"])
    form = {"biased": True} if kind == "bias" else {"mask": kind}
    return Workload(f"drawn{seed}", (batch, heads, q_len, dim), heads // group, k_len, everyday=True, **form)


def main():
    GROUPS["drawn"] = [drawn(seed) for seed in range(COUNT)]
    WORKLOADS.update({one.name: one for one in GROUPS["drawn"]})
    args = cli.parse(["bench", "--workloads", "drawn", "--providers", "auto", *sys.argv[1:]])
    args.command_line = script_command()
    return args.main(args)


if __name__ == "__main__":
    sys.exit(main())
