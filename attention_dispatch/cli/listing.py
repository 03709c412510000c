"""`attention-dispatch list`."""

import argparse

import torch

from attention_dispatch import explain, registry
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    rows = []
    for provider in map(registry.load, registry.names()):
        if provider.problem:
            fix = f"; run: {provider.install}" if provider.install else ""
            status = f"unavailable: {' '.join(provider.problem.split())}{fix}"
        else:
            status = _status(provider.name)
        rows.append([provider.name, "lossy" if provider.lossy else "exact", provider.version or "-", status])
    print(describe(choose_device(None)), table(["provider", "kind", "version", "status"], rows), sep="\n\n")
    return 0


def _status(name: str) -> str:
    """Whether a loaded provider takes an ordinary call on this machine's best device."""
    query = torch.empty(1, 1, 8192, 128, dtype=torch.bfloat16, device=choose_device(None))
    explained = [explain(query, query, query, is_causal=x, provider=name) for x in (True, False)]
    reasons = [each.declined.get(name) for each in explained]
    if reasons[0] == registry.LINEAR_ONLY:
        return "usable, for linear attention only"
    if all(reasons):
        return f"loaded, but declines a plain call: {reasons[0]}"
    return "usable when named; downloads its kernel" if registry.load(name).downloads else "usable"
