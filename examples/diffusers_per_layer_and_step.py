"""Choose the attention provider per part, per layer and per denoising step of a Flux pipeline.

    python examples/diffusers_per_layer_and_step.py  # A tiny random pipeline, on any machine.
    python examples/diffusers_per_layer_and_step.py --model PATH_OR_HUB_NAME --size 1024 --steps 28

The text encoder and the VAE stay exact, as do the first step and the denoiser's first and last blocks.
"""

import argparse
from collections import Counter
from typing import Any

import diffusers
import torch
import transformers

from attention_dispatch import apply_provider, install, record


def tiny_pipeline() -> tuple[diffusers.FluxPipeline, dict[str, Any]]:
    """Flux's parts with random weights. It has no tokenizers, so the prompt is given as token ids."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=2, num_attention_heads=1,
        joint_attention_dim=32, pooled_projection_dim=32,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.0)
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=2, num_heads=1)
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), vae=vae, transformer=transformer,
        text_encoder=None, tokenizer=None, text_encoder_2=transformers.T5EncoderModel(config).eval(),
        tokenizer_2=None,
    )  # fmt: skip
    return pipe, {"input_ids": torch.randint(64, (1, 8))}


@torch.no_grad()
def paint(pipe: diffusers.FluxPipeline, prompt: str | dict[str, Any], **settings: Any) -> Any:
    text: dict[str, Any] = {"prompt": prompt}
    if isinstance(prompt, dict):
        embeds = pipe.text_encoder_2(prompt["input_ids"].to(pipe.device))[0]
        text = {"prompt_embeds": embeds, "pooled_prompt_embeds": embeds[:, 0]}
    return pipe(**text, **settings, generator=torch.Generator().manual_seed(0), output_type="pt").images


def main(argv: list[str] | None = None) -> list[Counter[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a Flux pipeline on the Hub or in a folder")
    parser.add_argument("--prompt", default="A lighthouse in a storm")
    parser.add_argument("--size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--exact-steps", type=int, default=1, help="how many first steps stay exact")
    args = parser.parse_args(argv)

    pipe, prompt = (
        (diffusers.FluxPipeline.from_pretrained(args.model), args.prompt) if args.model else tiny_pipeline()
    )
    if torch.cuda.is_available():
        pipe.to(dtype=torch.bfloat16).to("cuda")
    pipe.set_progress_bar_config(disable=True)
    settings = {"height": args.size, "width": args.size, "num_inference_steps": args.steps}
    exact = paint(pipe, prompt, **settings)

    install()
    denoiser = pipe.transformer
    # Per layer: the innermost choice wins, so these two blocks stay exact whatever the denoiser has.
    for block in (denoiser.transformer_blocks[0], denoiser.single_transformer_blocks[-1]):
        apply_provider(block, "auto")

    def go_lossy() -> None:
        # Per part: only the denoiser. The emulation serves where the kernel can't, and min_seq=0 lets the
        # tiny model's short calls through.
        apply_provider(denoiser, "fp8,fp8_emulated", min_seq=0)

    served = []

    def after_step(_: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        served.append(Counter(call.provider for call in calls))
        calls.clear()
        if step + 1 == args.exact_steps:  # Per step: the first steps set the composition.
            go_lossy()
        return tensors

    if args.exact_steps == 0:
        go_lossy()
    with record() as calls:
        image = paint(pipe, prompt, **settings, callback_on_step_end=after_step)
    served.append(Counter(call.provider for call in calls))

    error = (image - exact).float().norm() / exact.float().norm()
    stages = ["text encoder and step 0", *(f"step {step}" for step in range(1, args.steps)), "VAE"]
    for stage, counts in zip(stages, served, strict=True):
        print(f"{stage:24}", ", ".join(f"{count} calls on {name}" for name, count in counts.items()))
    print(f"Against the exact image, the error is {error:.2e}.")
    return served


if __name__ == "__main__":
    main()
