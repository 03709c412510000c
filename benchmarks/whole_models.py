"""Times unchanged diffusers and transformers models under the dispatcher, against the same model on SDPA.

    python benchmarks/whole_models.py wan --providers fp8 sparse:density=0.3 --json model-wan.json

Weights are random, so nothing is downloaded. "compiled" compiles each repeated block with `fullgraph=True`.
"auto-by-name" enters by attn_implementation="attention_dispatch", and the others by `install()` alone.
"""

import argparse
import importlib.metadata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attention_dispatch import attention_provider, install, record, uninstall
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device
from attention_dispatch.utils.timing import time_alternately

BASELINE = "sdpa"
BY_NAME = "-by-name"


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
    description = f"Wan 1.3B denoising, {latents[0, 0].numel() // 4:,} tokens"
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
    return Workload(f"Flux denoising, {16 * side} px", "diffusers", "fp8", model, blocks, step)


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

    description = f"Llama 1B training, {tokens.numel():,} tokens in 8 documents"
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
def routed(workload: Workload, contender: str) -> Iterator[None]:
    if contender == BASELINE:
        yield
        return
    install()
    if by_name := contender.endswith(BY_NAME):
        workload.model.config._attn_implementation = "attention_dispatch"
    ((_, provider, options),) = candidates.parse([contender.removesuffix(BY_NAME)])
    with attention_provider(provider, fallback="error", checks=None, **options):
        yield
    if by_name:
        workload.model.config._attn_implementation = "sdpa"
    uninstall()


def measure(workload: Workload, providers: list[str], mode: str, device: torch.device, rounds: int) -> Any:
    """The fields of each contender's measurement. Calls under `torch.compile` can't be counted."""
    by_name = [name + BY_NAME for name in providers if workload.library == "transformers"]
    outputs, served = {}, {}

    def run(name: str) -> None:
        stance = "force_eager" if mode == "eager" else "fail_on_recompile" if name in outputs else "default"
        with routed(workload, name), torch.compiler.set_stance(stance):
            if name in outputs:
                workload.step()
                return
            with record() as calls:  # The first run compiles, and is not among the timed rounds.
                outputs[name] = workload.step().float()
            served[name] = Counter(f"calls on {call.provider}" for call in calls)

    steps = {name: partial(run, name) for name in (BASELINE, *providers, *by_name)}
    fields = {}
    for name, timing in time_alternately(steps, device, rounds=rounds, calls=1).items():
        difference = ((outputs[name] - outputs[BASELINE]).norm() / outputs[BASELINE].norm()).item()
        figures = {"difference": difference, **served[name]}
        fields[name] = {"ms": timing.ms, "rounds_ms": timing.rounds_ms, "figures": figures}
    return fields


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", choices=MODELS)
    add("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add("--providers", nargs="+", metavar="NAME[:OPTIONS]", help="default: fp8, and for llama auto")
    add("--depth", type=at_least(1), help="fewer layers than the real model has")
    add("--shrink", type=int, choices=[1, 4, 16], default=1, help="divides widths and lengths")
    add("--rounds", type=at_least(1), default=5)
    add("--json", type=output_file, metavar="FILE")
    args, device = parser.parse_args(), choose_device(None)
    workload, results = build(args.model, device, args.depth, args.shrink), Results.of_script(device)
    results.environment.versions[workload.library] = importlib.metadata.version(workload.library)
    for mode in args.modes:
        fields = measure(workload, args.providers or [workload.provider], mode, device, args.rounds)
        results.add(f"{args.model}-{mode}", f"{workload.description}, {len(workload.blocks)} blocks", fields)
        results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
