"""Samples google/ddpm-cifar10-32 from one seed, in float16, with exact attention and with 8-bit attention.

On a GPU that is `fp8`, and on a CPU `fp8_emulated`.

    python benchmarks/ddpm_pictures.py docs/images/ddpm.png --json benchmarks/results/ddpm.json
"""

import argparse

import torch
from diffusers import DDIMScheduler, UNet2DModel
from matplotlib.figure import Figure

from attention_dispatch import attention_provider, install, record
from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.utils.environment import choose_device

MODEL = "google/ddpm-cifar10-32"


def sum_in_float32(model: torch.nn.Module) -> None:
    """As a GPU does. Weights and activations keep float16's values, and most CPUs run this far faster."""
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
            layer.float()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            layer.register_forward_hook(lambda _, inputs, out: out.half())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("picture", type=output_file, help="the PNG to write")
    parser.add_argument("--json", type=output_file, help="also save the figures here")
    parser.add_argument("--images", type=at_least(1), default=6)
    parser.add_argument("--steps", type=at_least(1), default=20)
    args = parser.parse_args()

    device = choose_device(None)
    lossy = "fp8" if device.type == "cuda" else "fp8_emulated"
    unet = UNet2DModel.from_pretrained(MODEL, torch_dtype=torch.float16).to(device)
    if device.type == "cpu":
        sum_in_float32(unet)
    scheduler = DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(args.steps)
    noise = torch.randn(args.images, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)

    install()
    pictures = {}
    for provider, options in (("native", {}), (lossy, {"min_seq": 0})):
        sample = noise
        with attention_provider(provider, fallback="error", **options), record() as calls:
            for timestep in scheduler.timesteps:
                predicted = unet(sample.half(), timestep).sample.float()
                sample = scheduler.step(predicted, timestep, sample).prev_sample
        assert {(call.provider, call.dtype) for call in calls} == {(provider, torch.float16)}, str(calls)
        pictures[provider] = (sample.cpu() / 2 + 0.5).clamp(0, 1)

    difference = pictures[lossy] - pictures["native"]
    psnr = (-10 * difference.square().mean((1, 2, 3)).log10()).tolist()
    rows = {"exact": pictures["native"], lossy: pictures[lossy], "difference × 20": 0.5 + 20 * difference}
    figure = Figure((1.3 * args.images + 0.4, 4), layout="constrained")
    for axes, (name, row) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(torch.cat(list(row.clamp(0, 1)), 2).permute(1, 2, 0), interpolation="nearest")
        axes.set(xticks=[], yticks=[], ylabel=name)
    figure.savefig(args.picture, dpi=100)
    results = Results.of_script(device)
    results.measurements.append(
        Measurement(
            workload="ddpm",
            description=f"ddpm-cifar10-32, {args.steps} DDIM steps, float16",
            passes="step",
            contender=f"{lossy}:min_seq=0",
            status="untimed",
            provider=calls[0].provider,
            figures={"calls served": len(calls), "PSNR, dB": psnr},
        )
    )
    results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
