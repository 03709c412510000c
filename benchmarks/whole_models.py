"""Times unchanged diffusers and transformers models under the dispatcher, against the same model on SDPA.

    python benchmarks/whole_models.py wan flux llama --out benchmarks/results

Weights are random, so nothing is downloaded. "compiled" compiles each repeated block with `fullgraph=True`.
"""

import argparse
import importlib.metadata
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from attention_dispatch import attention_provider, install, record, uninstall
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.files import write_atomically
from attention_dispatch.utils.text import table
from attention_dispatch.utils.timing import time_alternately

BASELINE = "SDPA"
NAMED = 'attn_implementation="attention_dispatch"'


@dataclass
class Workload:
    description: str
    library: str
    provider: str
    model: Any
    blocks: list[torch.nn.Module]
    step: Callable[[], torch.Tensor]  # Returns a tensor that depends on every attention layer.


def wan(depth: int | None, shrink: int) -> Workload:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(
        num_attention_heads=12 // shrink or 1, ffn_dim=8960 // shrink, num_layers=depth or 30
    ).eval()
    for name, parameter in model.named_parameters():  # As `from_pretrained` leaves them.
        if set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.float()
    latents = torch.randn(1, 16, 21, 2 * (30 // shrink or 1), 2 * (52 // shrink or 1))  # 81 frames at 480p.
    inputs = latents, torch.tensor([500]), torch.randn(1, 512 // shrink, 4096)
    description = f"Wan 1.3B denoising step, {latents[0, 0].numel() // 4:,} tokens"
    step = torch.no_grad()(lambda: model(*inputs).sample)
    return Workload(description, "diffusers", "fp8", model, [*model.blocks], step)


def flux(depth: int | None, shrink: int) -> Workload:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        num_attention_heads=24 // shrink or 1,
        num_layers=depth or 19,
        num_single_layers=2 * (depth or 19),
        guidance_embeds=True,
    ).eval()
    side, text_len = 64 // shrink, 512 // shrink
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    inputs = {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, text_len, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": grid.to(torch.get_default_dtype()),
        "txt_ids": torch.zeros(text_len, 3),
    }
    step = torch.no_grad()(lambda: model(**inputs).sample)
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    return Workload(f"Flux denoising step, {16 * side} px", "diffusers", "fp8", model, blocks, step)


def llama(depth: int | None, shrink: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256 // shrink**2,
        hidden_size=2048 // shrink,
        intermediate_size=8192 // shrink,
        num_hidden_layers=depth or 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config).train()
    # The full update is computed, but with no learning rate every contender meets the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    positions = torch.arange(1024 // shrink).repeat(1, 8)
    tokens = torch.randint(config.vocab_size, positions.shape)

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        model(input_ids=tokens, position_ids=positions, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    description = f"Llama 1B training step, {tokens.numel():,} tokens in 8 documents"
    return Workload(description, "transformers", "auto", model, [*model.model.layers], step)


MODELS = {"wan": wan, "flux": flux, "llama": llama}


def build(name: str, device: torch.device, depth: int | None = None, shrink: int = 1) -> Workload:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with device:
        workload = MODELS[name](depth, shrink)
    torch.set_default_dtype(torch.float32)
    for block in workload.blocks:
        block.compile(fullgraph=True, dynamic=False)
    return workload


@contextmanager
def routed(workload: Workload, route: str) -> Iterator[None]:
    if route == BASELINE:
        yield
        return
    install()
    if route == NAMED:
        workload.model.config._attn_implementation = "attention_dispatch"
    ((_, provider, options),) = candidates.parse([workload.provider])
    with attention_provider(provider, fallback="error", checks=None, **options):
        yield
    if route == NAMED:
        workload.model.config._attn_implementation = "sdpa"
    uninstall()


def measure(workload: Workload, device: torch.device, modes: list[str], rounds: int) -> list[dict[str, Any]]:
    routes = [BASELINE, "install()", *[NAMED] * (workload.library == "transformers")]
    variants = {f"{mode} {route}": (mode, route) for mode in modes for route in routes}
    outputs, served = {}, {}

    def run(name: str) -> None:
        mode, route = variants[name]
        stance = "force_eager" if mode == "eager" else "fail_on_recompile" if name in outputs else "default"
        with routed(workload, route), torch.compiler.set_stance(stance):
            if name in outputs:
                workload.step()
                return
            with record() as calls:  # The first run compiles, and is not among the timed rounds.
                outputs[name] = workload.step().float()
            served[name] = Counter(call.provider for call in calls)

    timings = time_alternately(
        {name: partial(run, name) for name in variants}, device, rounds=rounds, calls=1
    )
    rows = []
    for name, (mode, route) in variants.items():
        baseline = f"{mode} {BASELINE}"
        row = {"mode": mode, "route": route, "ms": timings[name].ms, "rounds_ms": timings[name].rounds_ms}
        row["speedup"] = timings[baseline].ms / timings[name].ms
        row["difference"] = ((outputs[name] - outputs[baseline]).norm() / outputs[baseline].norm()).item()
        rows.append({**row, "eager_calls": served[name]})
    return rows


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument(
        "--provider", metavar="NAME[:OPTIONS]", help="instead of fp8 for wan and flux, and auto for llama"
    )
    parser.add_argument("--depth", type=int, help="fewer layers than the real model has")
    parser.add_argument(
        "--shrink", type=int, choices=[1, 4, 16], default=1, help="divides widths and lengths"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a folder for model-NAME.json")
    args = parser.parse_args(argv)
    device = choose_device(None)
    for name in args.models:
        workload = build(name, device, args.depth, args.shrink)
        workload.provider = args.provider or workload.provider
        rows = measure(workload, device, args.modes, args.rounds)
        environment = describe(device)
        environment.versions[workload.library] = importlib.metadata.version(workload.library)
        print(f"{workload.description}, {len(workload.blocks)} blocks, {workload.provider}; {environment}")
        cells = [
            (
                row["mode"],
                row["route"],
                f"{row['ms']:.1f}",
                f"{row['speedup']:.2f}x",
                f"{row['difference']:.4f}",
            )
            for row in rows
        ]
        print(table(("mode", "route", "ms", "speed-up", "difference"), cells), flush=True)
        if args.out:
            result = {
                "format": "attention-dispatch whole model",
                "version": 1,
                "command": " ".join(["python benchmarks/whole_models.py", *argv]),
                "environment": environment.model_dump(mode="json"),
                "workload": workload.description,
                "blocks": len(workload.blocks),
                "provider": workload.provider,
                "rows": rows,
            }
            write_atomically(args.out / f"model-{name}.json", json.dumps(result, indent=1) + "\n")
        del workload  # Two of these may not fit on the device together.


if __name__ == "__main__":
    main(sys.argv[1:])
