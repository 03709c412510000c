"""`attention-dispatch bench`."""

import argparse
import importlib.util
import os
import re
from functools import partial
from pathlib import Path

import torch

from attention_dispatch import attention_provider
from attention_dispatch.bench import linear, runner, softmax, workloads
from attention_dispatch.bench.patterns import PATTERNS
from attention_dispatch.bench.results import Pass, Results
from attention_dispatch.cli.arguments import at_least, output_file, seconds, split_commas
from attention_dispatch.conformance import candidates
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.chains import resolve
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import read_versioned
from attention_dispatch.utils.text import hyphenated
from attention_dispatch.utils.timing import ROUNDS

_PASSES: dict[str, list[Pass]] = {
    "forward": ["forward"],
    "backward": ["forward+backward"],
    "both": ["forward", "forward+backward"],
}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--providers",
        nargs="+",
        metavar="NAME[:OPTIONS]",
        help="as in: triton fp8 fp8:qk=fp8,min_seq=0 (default: each usable one)",
    )
    groups, singles = ", ".join(workloads.GROUPS), ", ".join(workloads.WORKLOADS)
    named = f"groups ({groups}) or single ones ({singles}); default: main on a GPU, small on a CPU"
    add("--workloads", nargs="+", metavar="NAME", help=named)
    add(
        "--linear",
        nargs="*",
        metavar="VARIANT",
        help=f"linear attention instead, against the token loop: {', '.join(linear.VARIANTS)} (default: all)",
    )
    add(
        "--pass",
        dest="passes",
        type=hyphenated,
        choices=_PASSES,
        default="both",
        help="backward times the forward and backward together (default: both)",
    )
    add("--device", help="default: cuda if there is a GPU, else cpu")
    add(
        "--dtype",
        type=lambda text: _DTYPES.get(hyphenated(text), hyphenated(text)),
        choices=_DTYPES.values(),
        help="default: on a GPU the workload's, which is mostly bfloat16; on a CPU float32",
    )

    add = parser.add_argument_group("a shape of your own").add_argument
    add("--shape", type=_shape, action="append", metavar="BATCH,HEADS,LENGTH,DIM", help="repeatable")
    add("--kv-heads", type=at_least(1), metavar="N", help="fewer key heads than query heads")
    add("--k-len", type=at_least(1), metavar="N", help="a key length unlike the query's")
    add("--mask", type=hyphenated, choices=PATTERNS, help="the mask of the named workload of that kind")
    add("--structured", action="store_true", help="give providers the mask from `masks`")

    add = parser.add_argument_group("under torchrun, which splits the sequence over its ranks").add_argument
    add("--strategies", nargs="+", metavar="NAME", help="ring, ulysses (both by default), hybrid, auto")
    add("--layout", type=hyphenated, metavar="NAME", help="contiguous (default) or zigzag")

    add = parser.add_argument_group("how long to take").add_argument
    add("--budget", type=seconds, default=0.2, metavar="SECONDS", help="for each measurement (default: 0.2)")
    add("--rounds", type=at_least(ROUNDS), default=ROUNDS, metavar="N", help=f"default: {ROUNDS}")
    add("--warm-only", action="store_true", help="fill the compilers' caches, and time nothing")

    add = parser.add_argument_group("files").add_argument
    add("--json", type=output_file, metavar="FILE", help="save the results, as they come")
    add("--plot", type=_plot_file, metavar="FILE", help="draw them as .png, .svg or .pdf")
    selecting = "--workloads, --providers and --pass select among them"
    add("--from", dest="stored", type=Path, metavar="FILE", help=f"show stored results instead; {selecting}")


def main(args: argparse.Namespace) -> int:
    if not args.shape and (args.kv_heads or args.k_len or args.mask or args.structured):
        raise InvalidArguments("--kv-heads, --k-len, --mask and --structured describe a --shape; pass one")
    if args.warm_only and (args.json or args.plot or args.stored):
        raise InvalidArguments("--warm-only has no results; leave out --json, --plot and --from")
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_WORLD_SIZE" in os.environ
    if (args.strategies or args.layout) and not under_torchrun:
        raise InvalidArguments("--strategies and --layout need two or more ranks; start bench with torchrun")
    if args.stored:
        results = _stored(args)
    elif under_torchrun:
        results = _over_ranks(args)
        if os.environ["RANK"] != "0":
            return 0
    else:
        device = choose_device(args.device)
        trials = _trials(args, device)
        results = Results(command=args.command_line, environment=describe(device))
        with attention_provider("native", fallback="error", checks=False):
            if args.warm_only:
                return 0 if runner.warm(trials, _PASSES[args.passes]) else 1
            passes = _PASSES[args.passes]
            runner.run(trials, passes, results, budget_s=args.budget, rounds=args.rounds, path=args.json)
    print(results)
    if args.plot:
        from attention_dispatch.bench import plot  # Late: matplotlib is optional.

        plot.save(results, args.plot)
    return int(not args.stored and any(one.status == "failed" for one in results.measurements))


def _over_ranks(args: argparse.Namespace) -> Results:
    from attention_dispatch.bench import ranks  # Late: torch.distributed's tools are slow to load.

    if args.linear is not None or args.warm_only:
        raise InvalidArguments("--linear and --warm-only take one process; run them without torchrun")
    device = choose_device(args.device)
    strategies = [hyphenated(name) for name in split_commas(args.strategies or ["ring", "ulysses"])]
    settings = {"strategies": strategies, "layout": args.layout or "contiguous", "rounds": args.rounds}
    with ranks.joined(device), attention_provider("native", fallback="error", checks=False):
        launcher = f"torchrun --nproc-per-node {os.environ['LOCAL_WORLD_SIZE']} --no-python"
        results = Results(command=f"{launcher} {args.command_line}", environment=describe(device))
        ranks.run(_trials(args, device), _PASSES[args.passes], results, device, path=args.json, **settings)
    return results


def _trials(args: argparse.Namespace, device: torch.device) -> runner.Trials:
    on_gpu = device.type == "cuda"
    dtype = getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32"))
    if args.linear is not None:
        if args.workloads or args.kv_heads or args.k_len or args.mask:
            raise InvalidArguments("--linear takes only a --shape; leave out the other workload flags")
        variants = [hyphenated(name) for name in split_commas(args.linear)]
        return linear.trials(variants, args.shape or [], split_commas(args.providers or []), device, dtype)
    chosen = workloads.named(split_commas(args.workloads or []))
    chosen += [_own_workload(shape, args) for shape in args.shape or []]
    chosen = chosen or workloads.GROUPS["main" if on_gpu else "small"]
    if args.providers:
        field = candidates.parse(args.providers)
        for candidate in field:
            resolve(candidate.provider, candidate.options)  # Checks the name, the package and the options.
    else:
        field = candidates.unless_named(references=not on_gpu)  # They take seconds on the GPU's workloads.
    return {one.name: partial(softmax.prepare, one, field, device, args.dtype and dtype) for one in chosen}


def _own_workload(shape: tuple[int, int, int, int], args: argparse.Namespace) -> workloads.Workload:
    if args.kv_heads and shape[1] % args.kv_heads:
        raise InvalidArguments(f"--kv-heads {args.kv_heads} must divide the {shape[1]} heads of --shape")
    if args.structured and not args.mask:
        raise InvalidArguments("--structured needs a --mask")
    if args.mask and args.mask != "causal" and args.k_len not in (None, shape[2]):
        raise InvalidArguments(f"--mask {args.mask} needs equal lengths; leave out --k-len")
    name = "x".join(map(str, shape))
    return workloads.Workload(name, shape, args.kv_heads, args.k_len, args.mask, args.structured)


def _stored(args: argparse.Namespace) -> Results:
    if args.json or args.shape:
        raise InvalidArguments("--from measures nothing; leave out --json and --shape")
    return selected(read_versioned(args.stored, Results), args)


def selected(results: Results, args: argparse.Namespace) -> Results:
    """What --workloads, --providers and --pass select."""
    kept = [one for one in results.measurements if one.passes in ("step", *_PASSES[args.passes])]
    if args.workloads:
        names = set(map(hyphenated, split_commas(args.workloads)))
        names |= {one.name for group in names for one in workloads.GROUPS.get(group, [])}
        names |= set(args.workloads)  # A script names its workloads and contenders as it likes.
        kept = [one for one in kept if {one.workload, re.sub("-(eager|graph)$", "", one.workload)} & names]
    if args.providers:
        labels = {candidate.label for candidate in candidates.parse(args.providers)} | set(args.providers)
        kept = [one for one in kept if one.contender in labels or one.contender in one.speedups]
    if not kept:
        held = ", ".join(dict.fromkeys(one.workload for one in results.measurements))
        raise InvalidArguments(f"nothing in {args.stored} matches; it holds {held or 'no measurements'}")
    return results.model_copy(update={"measurements": kept})


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.lower().strip("()[] "))
    if len(sizes) != 4 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not four positive sizes; pass one like 1,24,4608,128")
    return tuple(map(int, sizes))


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("needs matplotlib; run: pip install matplotlib")
    return output_file(text)
