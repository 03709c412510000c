"""What `sparse` costs on real weights: each model's own measure, and its layers' error by the share skipped.

    python benchmarks/sparse_quality.py dinov2 smollm2 ddpm --out benchmarks/results --plot sparse.png

With no model named, it only plots the results that are in the folder.
"""

import argparse
import json
import math
import shlex
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch import attention_provider, install, record
from attention_dispatch.backends import sparse
from attention_dispatch.kernels.sparse import plain
from attention_dispatch.kernels.sparse.sparsity import BLOCK, Sparsity
from attention_dispatch.request import Request
from attention_dispatch.tuning.watching import watching
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import write_atomically

BUDGETS = {
    "top_p": [0.999, 0.995, 0.99, 0.985, 0.98, 0.97, 0.95, 0.9, 0.8, 0.7, 0.5],
    "density": [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.15],
}
SAMPLED_BLOCKS, ROW_STEP = 8, 8  # A layer's error is taken on every eighth row of eight blocks.
LONG = 4096  # Keys. Shorter layers are left out of the averages.


class Workload(NamedTuple):
    description: str
    run: Callable[[], Tensor]
    compare: Callable[[Tensor, Tensor], dict[str, Any]]  # Of the sparse result and the exact one.


def photos(size: int, names: tuple[str, ...]) -> Tensor:
    import skimage.data

    pixels = [torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255 for name in names]
    return torch.cat([F.interpolate(x, (size, size), mode="bicubic", antialias=True) for x in pixels])


def dinov2(device: torch.device, dtype: torch.dtype) -> Workload:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", dtype=dtype).to(device)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    inputs = ((photos(896, ("astronaut", "chelsea", "coffee")) - mean) / std).to(device, dtype)

    def compare(found: Tensor, exact: Tensor) -> dict[str, Any]:
        cosines = F.cosine_similarity(found, exact, dim=-1).mean(1)
        return {"patch_cosine": cosines.mean().item(), "by_photo": cosines.tolist()}

    return Workload("dinov2-small, 4,097 tokens", lambda: model(inputs)[0][:, 1:].float(), compare)


def smollm2(device: torch.device, dtype: torch.dtype) -> Workload:
    from pydoc_data.topics import topics  # Python's language reference.

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    text = "\n\n".join(dict.fromkeys(topics.values()))[:60_000]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :8192].to(device)
    assert tokens.shape[1] == 8192

    def losses() -> Tensor:
        hidden = model.model(tokens, use_cache=False)[0][0, :-1]
        pieces = zip(hidden.split(512), tokens[0, 1:].split(512), strict=True)
        return torch.cat([F.cross_entropy(model.lm_head(x).float(), y, reduction="none") for x, y in pieces])

    def compare(found: Tensor, exact: Tensor) -> dict[str, Any]:
        return {"perplexity": math.exp(found.mean()), "exact_perplexity": math.exp(exact.mean())}

    return Workload("SmolLM2-135M-Instruct, 8,192 tokens", losses, compare)


def ddpm(device: torch.device, dtype: torch.dtype) -> Workload:
    """At four times the size that it was trained on, since at its own it has two blocks."""
    from diffusers import DDPMScheduler, UNet2DModel

    name, timestep = "google/ddpm-cifar10-32", torch.tensor([300])
    model = UNet2DModel.from_pretrained(name, torch_dtype=dtype).to(device)
    clean = photos(128, ("chelsea",)) * 2 - 1
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    noisy = DDPMScheduler.from_pretrained(name).add_noise(clean, noise, timestep).to(device, dtype)

    def compare(found: Tensor, exact: Tensor) -> dict[str, Any]:
        return {"error": ((found - exact).norm() / exact.norm()).item()}

    description = "ddpm-cifar10-32 at 128 px, 4,096 tokens"
    return Workload(description, lambda: model(noisy, timestep.to(device)).sample.float(), compare)


MODELS = {"dinov2": dinov2, "smollm2": smollm2, "ddpm": ddpm}


def sweep(request: Request) -> dict[tuple[str, float], tuple[float, float, float]]:
    """For each budget: the share skipped, and the error with means and without. Kept blocks are exact."""
    call = plain.Call(*request.qkv, None, request.scale, request.band)
    pooled, group, device = plain.pool(call), request.heads // request.kv_heads, request.device
    blocks = torch.linspace(0, request.q_len // BLOCK - 1, SAMPLED_BLOCKS + 1, device=device)[1:].long()
    rows = (blocks[:, None] * BLOCK + torch.arange(0, BLOCK, ROW_STEP, device=device)).flatten()
    query, key, value = request.query[:, :, rows].float() * request.scale, *request.qkv[1:]
    key, value = (x.float().repeat_interleave(group, 1) for x in (key, value))
    seen = request.band.keeps(rows[:, None], torch.arange(request.k_len, device=device))
    scores = (query @ key.mT).masked_fill(~seen, -math.inf)
    lse, padding = scores.logsumexp(3, keepdim=True), -request.k_len % BLOCK
    weights = F.pad((scores - lse).exp(), (0, padding)).unflatten(3, (-1, BLOCK))
    # Each block's part of each row, from which any choice of blocks is a sum.
    masses = weights.sum(4)
    parts = torch.einsum(
        "bhrjk,bhjkd->bhrjd", weights, F.pad(value, (0, 0, 0, padding)).unflatten(2, (-1, BLOCK))
    )
    stand_ins = (query @ pooled.key.mT + pooled.log_counts[:, :, None] - lse).exp()
    exact, found = parts.sum(3), {}
    for option, budgets in BUDGETS.items():
        for budget in budgets:
            visible, skipped = plain.select(call, pooled, Sparsity(None, None)._replace(**{option: budget}))
            share, skipped = (skipped.sum() / visible.sum()).item(), skipped[:, :, rows // BLOCK]
            mass = (masses * ~skipped).sum(3, keepdim=True)
            mixed, extra = ((~skipped).float()[..., None, :] @ parts)[..., 0, :], stand_ins.where(skipped, 0)
            outs = (mixed + extra @ pooled.value) / (mass + extra.sum(3, keepdim=True)), mixed / mass
            with_means, without = (((out - exact).norm() / exact.norm()).item() for out in outs)
            found[option, budget] = share, with_means, without
    return found


@torch.no_grad()
def run_exactly(workload: Workload) -> tuple[Tensor, dict[str, list[Any]]]:
    """With each budget's `sweep`, averaged over the layers."""
    layers = defaultdict(list)

    def note(_: Any, request: Request) -> None:
        if request.k_len >= LONG:
            for budget, figures in sweep(request).items():
                layers[budget].append(figures)

    with watching(note, all_threads=False), attention_provider("native"):
        exact = workload.run()
    curves: dict[str, list[Any]] = {option: [] for option in BUDGETS}
    for (option, budget), figures in layers.items():
        share, with_means, without = map(statistics.fmean, zip(*figures, strict=True))
        curves[option].append({"budget": budget, "skipped": share, "error": with_means, "no_means": without})
    return exact, curves


@torch.no_grad()
def run_sparsely(workload: Workload, top_p: float) -> tuple[Tensor, list[float]]:
    """With the share that each layer skipped."""
    shares = []

    def note(_: Any, request: Request) -> None:
        if request.k_len >= LONG:
            shares.append(sparse.share_skipped(request, sparse.Options(top_p=top_p)))

    chosen = attention_provider("sparse", fallback="error", min_seq=0, top_p=top_p)
    with watching(note, all_threads=False), chosen, record() as calls:
        found = workload.run()
    assert {call.provider for call in calls} == {"sparse"}, str(calls)
    return found, shares


def measure(workload: Workload, top_ps: list[float]) -> dict[str, Any]:
    (exact, curves), runs = run_exactly(workload), []
    for top_p in top_ps:
        found, shares = run_sparsely(workload, top_p)
        runs.append({"top_p": top_p, "skipped": statistics.fmean(shares), **workload.compare(found, exact)})
        print(workload.description, runs[-1], flush=True)
        runs[-1]["skipped_by_layer"] = shares
    return {"workload": workload.description, "runs": runs, "layer_error": curves}


def plot(folder: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    files = [folder / f"sparse-{name}.json" for name in MODELS]
    results = [json.loads(file.read_text(encoding="utf-8")) for file in files if file.exists()]
    figure = Figure((3.6 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, squeeze=False)[0]
    for axes, result in zip(panels, results, strict=True):
        for colour, (option, points) in enumerate(result["layer_error"].items()):
            shares = [100 * point["skipped"] for point in points]
            for field, style, label in (("error", "-", option), ("no_means", ":", f"{option}, no means")):
                axes.plot(shares, [point[field] for point in points], f"C{colour}{style}", label=label)
        default = next(x for x in result["layer_error"]["top_p"] if x["budget"] == sparse.TOP_P)
        axes.plot(100 * default["skipped"], default["error"], "ko", label="the default")
        axes.set(xlabel="blocks skipped, %", xlim=(0, 100), ylim=(0, None))
        axes.set_title(result["workload"], fontsize=10)
    panels[0].set_ylabel("a layer's mean relative error")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--top-p", nargs="*", type=float, default=[sparse.TOP_P], help="a whole run for each")
    parser.add_argument("--out", type=Path, required=True, help="a folder for sparse-NAME.json")
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    args = parser.parse_args(argv)
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no model is named {min(unknown)!r}; choose among {', '.join(MODELS)}")
    device = choose_device(None)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    install()
    for name in args.models:
        result = {
            "format": "attention-dispatch sparse quality",
            "version": 1,
            "command": shlex.join(["python", "benchmarks/sparse_quality.py", *argv]),
            "environment": describe(device).model_dump(mode="json"),
            "dtype": str(dtype).removeprefix("torch."),
            **measure(MODELS[name](device, dtype), args.top_p),
        }
        write_atomically(args.out / f"sparse-{name}.json", json.dumps(result, indent=1) + "\n")
    if args.plot:
        plot(args.out, args.plot)


if __name__ == "__main__":
    main(sys.argv[1:])
