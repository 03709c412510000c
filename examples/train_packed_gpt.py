"""Trains one small GPT on packed documents under several providers, and plots loss and step time.

The model calls `F.scaled_dot_product_attention` with a dense bool mask, and knows nothing of providers.
The text is the source of Python's standard library, byte by byte, unless you pass `--text`.

    python examples/train_packed_gpt.py --plot training.png
"""

import argparse
import io
import random
import re
import statistics
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention_dispatch import attention_provider, install, record
from attention_dispatch.bench.results import Results
from attention_dispatch.utils.files import write_atomically


class Size(NamedTuple):
    layers: int
    heads: int
    head_dim: int
    batch: int
    length: int
    longest_document: int
    steps: int


ON_GPU = Size(layers=4, heads=4, head_dim=128, batch=4, length=8192, longest_document=2048, steps=200)
ON_CPU = Size(layers=2, heads=2, head_dim=32, batch=2, length=256, longest_document=96, steps=30)
HELD_OUT_BATCHES = 4


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles).flatten(-2).to(x.dtype)


class Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.to_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor, angles: Tensor) -> Tensor:
        q_blhd, k_blhd, v_blhd = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q_blhd, angles), rotate(k_blhd, angles), v_blhd))
        x = x + self.to_out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    angles: Tensor

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(size.heads, width) for _ in range(size.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        rates = 10_000 ** -torch.linspace(0, 1, size.head_dim // 2)
        self.register_buffer("angles", torch.exp(1j * torch.arange(size.length)[:, None, None] * rates))

    def forward(self, tokens: Tensor, documents: Tensor) -> Tensor:
        """The loss of predicting each next byte within its document."""
        mask = (documents[:, None, :, None] == documents[:, None, None]).tril_()
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask, self.angles)
        targets = tokens[:, 1:].masked_fill(documents[:, 1:] != documents[:, :-1], -100)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), targets.flatten())


def packed_batches(paths: list[Path], size: Size) -> Tensor:
    """(batches, 2, batch, length): bytes, and their document ids. Two blank lines end a document."""
    texts = [text for path in paths for text in re.split(rb"\n{3,}", path.read_bytes()) if text]
    longest = size.longest_document
    documents = [text[at : at + longest] for text in texts for at in range(0, len(text), longest)]
    random.Random(0).shuffle(documents)
    per_batch = size.batch * size.length
    batches = min(sum(map(len, documents)) // per_batch, size.steps + HELD_OUT_BATCHES)
    if batches <= HELD_OUT_BATCHES:
        sys.exit(f"the text is too short; pass at least {(HELD_OUT_BATCHES + 1) * per_batch} bytes")
    tokens = torch.frombuffer(bytearray(b"".join(documents)), dtype=torch.uint8)
    ids = torch.repeat_interleave(torch.tensor([len(document) for document in documents]))
    return torch.stack(
        [x[: batches * per_batch].long().view(batches, size.batch, -1) for x in (tokens, ids)], 1
    )


def train(provider: str, data: Tensor, size: Size) -> dict[str, Any]:
    held_out, batches, device = data[:HELD_OUT_BATCHES], data[HELD_OUT_BATCHES:], data.device
    torch.manual_seed(0)
    model = GPT(size).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=data.is_cuda)
    options = {"min_seq": 0} if provider.startswith("fp8") else {}
    losses, step_ms = [], []
    with attention_provider(provider, fallback="error", **options):
        for step in range(size.steps):
            start = time.perf_counter()
            optimiser.param_groups[0]["lr"] = 1e-3 * min(10 * (step + 1) / size.steps, 1 - step / size.steps)
            with autocast:
                loss = model(*batches[step % len(batches)])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
            step_ms.append(1e3 * (time.perf_counter() - start))
        with torch.no_grad(), autocast, record() as calls:
            final = statistics.mean(model(*batch).item() for batch in held_out)
    ran = ", ".join(sorted({call.provider for call in calls}))
    figures = {"held-out loss": final, "training loss": losses}
    return {"provider": ran, "ms": statistics.median(step_ms), "figures": figures}


def plot(runs: dict[str, dict[str, Any]], title: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(2, 1))
    for below, (provider, run) in enumerate(runs.items()):
        width = 2 * (len(runs) - below) - 1  # The curves nearly coincide, so each is thinner than the last.
        label = f"{provider}: {run['figures']['held-out loss']:.4f}"
        (line,) = curves.plot(run["figures"]["training loss"], linewidth=width, label=label)
        bars.bar_label(bars.bar(provider, run["ms"], color=line.get_color()), fmt="%.1f")
    curves.set(xlabel="step", ylabel="training loss (nats a byte)")
    curves.legend(title="final held-out loss")
    bars.set(ylabel="median step (ms)", ymargin=0.12)
    figure.suptitle(title)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    size = ON_GPU if on_gpu else ON_CPU
    providers = ["native", "triton", "fp8"] if on_gpu else ["native", "fp8_emulated"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--providers", nargs="+", default=providers, help="the first is the baseline")
    parser.add_argument("--steps", type=int, default=size.steps)
    parser.add_argument("--text", nargs="+", type=Path, help="files to train on")
    parser.add_argument("--plot", type=Path, default=Path("train_packed_gpt.png"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; pass 1 or more")
    size = size._replace(steps=args.steps)
    paths = args.text or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = packed_batches(paths, size).to("cuda" if on_gpu else "cpu")

    install()
    runs = {provider: train(provider, data, size) for provider in args.providers}
    results, tokens = Results.of_script(data.device), f"{size.batch} × {size.length:,} packed tokens"
    model = f"{size.layers} layers, {size.heads} heads of {size.head_dim}"
    results.add("packed-gpt", f"{model}, {size.steps} steps of {tokens}", runs)
    print(results)
    results.save(args.json)
    write_atomically(args.plot, plot(runs, f"{tokens} a step, {results.environment.hardware}"))
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
