"""Runs a command of the package on a Hopper GPU, with the Triton code that an Ampere or Ada card would get.

    python benchmarks/as_other_gpu.py 8.6 verify --providers triton --jobs 0

Triton lowers for that card, and is held to its shared memory. Only the last step, ptxas, targets sm_90. So
results are that code's, but times are not that card's, and torch's own kernels stay Hopper's.
It changes this process alone, so `verify` needs `--jobs 0`.
"""

import os
import sys

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from attention_dispatch import cli
from attention_dispatch.bench.results import script_command
from attention_dispatch.kernels.runtime.binary import Binary

SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99}


def pretend(capability):
    """Returns a list that receives the metadata of each kernel loaded."""
    loaded, load, assemble = [], Binary.load, CUDABackend.make_cubin
    most = SHARED_KIB[capability] * 1024

    def checked_load(binary, compiled):
        facts = compiled.metadata
        loaded.append(facts)
        if facts.target.arch != 10 * capability[0] + capability[1] or "wgmma" in compiled.asm["ptx"]:
            raise SystemExit(f"{facts.name} was lowered for {facts.target}, and not for {capability}")
        if facts.shared > most:
            raise RuntimeError(f"it needs {facts.shared:,} bytes of shared memory, and this GPU has {most:,}")
        load(binary, compiled)

    # These binaries must not be taken for that card's own.
    triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, "as-other-gpu")
    torch.cuda.get_device_capability = lambda device=None: capability
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(
        self, ptx, metadata, options, 90
    )
    Binary.load = checked_load
    return loaded


def main():
    choices = {f"{major}.{minor}": (major, minor) for major, minor in SHARED_KIB}
    if len(sys.argv) < 3 or sys.argv[1] not in choices:
        raise SystemExit(f"usage: as_other_gpu.py {{{','.join(choices)}}} COMMAND [ARGUMENT ...]")
    capability = choices[sys.argv[1]]
    torch.cuda.init()
    loaded = pretend(capability)
    args = cli.parse(sys.argv[2:])
    args.command_line = script_command()
    status = args.main(args)
    if not loaded:
        raise SystemExit("none of our kernels ran in this process")
    most = max(facts.shared for facts in loaded)
    print(f"{len(loaded)} kernels were lowered for {sys.argv[1]}, with up to {most:,} bytes of shared memory")
    if most > SHARED_KIB[capability] * 1024:
        raise SystemExit(f"that card has only {SHARED_KIB[capability]} KiB")
    return status


if __name__ == "__main__":
    sys.exit(main())
