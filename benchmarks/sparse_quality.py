"""What `sparse` costs on real weights: each model's own measure, and its layers' error by the share skipped.

    python benchmarks/sparse_quality.py dinov2 smollm2 ddpm --json sparse-quality.json --plot sparse.png

"NAME-layers" has, for each budget, what skipping alone costs the mean layer.
"""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch import attention_provider, install, record
from attention_dispatch.backends import sparse
from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.kernels.sparse import plain
from attention_dispatch.kernels.sparse.sparsity import BLOCK, Sparsity
from attention_dispatch.request import Request
from attention_dispatch.tuning.watching import watching
from attention_dispatch.utils.environment import choose_device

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
        return {"patch cosine": cosines.mean().item(), "cosine by photo": cosines.tolist()}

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
        added = math.expm1(found.mean() - exact.mean())
        return {"perplexity": math.exp(found.mean()), "% added to perplexity": round(100 * added, 2)}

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
        return {"difference": ((found - exact).norm() / exact.norm()).item()}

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
def run_exactly(workload: Workload) -> tuple[Tensor, dict[str, dict[str, Any]]]:
    """With each budget's `sweep`, averaged over the layers."""
    layers = defaultdict(list)

    def note(_: Any, request: Request) -> None:
        if request.k_len >= LONG:
            for budget, figures in sweep(request).items():
                layers[budget].append(figures)

    with watching(note, all_threads=False), attention_provider("native"):
        exact = workload.run()
    curves = {}
    for option, budgets in BUDGETS.items():
        means = torch.tensor([layers[option, budget] for budget in budgets]).mean(1)
        shares, with_means, without = means.T.tolist()
        curves[option] = {"budget": budgets, "skipped": shares, "error": with_means, "no means": without}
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


def measure(name: str, workload: Workload, top_ps: list[float]) -> list[Measurement]:
    (exact, curves), measurements = run_exactly(workload), []
    untimed = partial(Measurement, description=workload.description, passes="step", status="untimed")
    for top_p in top_ps:
        found, shares = run_sparsely(workload, top_p)
        figures = {
            "% skipped": round(100 * statistics.fmean(shares), 1),
            "% skipped by layer": [round(100 * share) for share in shares],
            **workload.compare(found, exact),
        }
        measurements.append(
            untimed(workload=name, contender=f"sparse:top_p={top_p}", provider="sparse", figures=figures)
        )
    return measurements + [untimed(workload=f"{name}-layers", contender=x, figures=curves[x]) for x in curves]


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    models = defaultdict(dict)
    for one in results.measurements:
        if one.contender in BUDGETS:
            models[one.description][one.contender] = one.figures
    figure = Figure((3.6 * len(models), 3.4), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, squeeze=False)[0]
    for axes, (title, curves) in zip(panels, models.items(), strict=True):
        for colour, (option, curve) in enumerate(curves.items()):
            shares = [100 * share for share in curve["skipped"]]
            axes.plot(shares, curve["error"], f"C{colour}-", label=option)
            axes.plot(shares, curve["no means"], f"C{colour}:", label=f"{option}, no means")
        curve, at = curves["top_p"], BUDGETS["top_p"].index(sparse.TOP_P)
        axes.plot(100 * curve["skipped"][at], curve["error"][at], "ko", label="the default")
        axes.set(xlabel="blocks skipped, %", xlim=(0, 100), ylim=(0, None))
        axes.set_title(title, fontsize=10)
    panels[0].set_ylabel("a layer's mean relative error")
    panels[0].legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--top-p", nargs="*", type=float, default=[sparse.TOP_P], help="a whole run for each")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="a PNG to write")
    args, device = parser.parse_args(), choose_device(None)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    results = Results.of_script(device)
    install()
    for name in args.models:
        results.measurements += measure(name, MODELS[name](device, dtype), args.top_p)
        results.save(args.json)
    print(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
