"""A Flux image, with its text and image tokens split over the ranks.

    torchrun --standalone --nproc-per-node 4 examples/parallel/flux.py --model black-forest-labs/FLUX.1-dev

Without --model it runs a tiny random pipeline, on a CPU too, and compares the result with one rank's.
"""

import launch
import torch
import torch.distributed as dist
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from torch.distributed.device_mesh import init_device_mesh

from attention_dispatch import apply_provider, install, parallel


def tiny_pipeline(device: str) -> tuple[FluxPipeline, dict]:
    sizes = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 6, "attention_head_dim": 16}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6)}
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipe = FluxPipeline(
        FlowMatchEulerDiscreteScheduler(), transformer=FluxTransformer2DModel(**sizes), **absent
    )
    request = {"height": 144, "width": 176, "num_inference_steps": 2, "output_type": "latent"}
    request["prompt_embeds"] = torch.randn(1, 13, 32).to(device)
    request["pooled_prompt_embeds"] = torch.randn(1, 32).to(device)
    return pipe, request


def main() -> None:
    parser = launch.parser_for(__doc__)
    parser.add_argument("--model", help="a Flux pipeline: a folder, or a name on the Hub")
    parser.add_argument("--prompt", default="A lighthouse in fog, at dawn")
    parser.add_argument("--output", default="flux.png")
    args = parser.parse_args()

    install()
    with launch.ranks() as device:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        if args.model:
            pipe, request = (
                FluxPipeline.from_pretrained(args.model, dtype=torch.bfloat16),
                {"prompt": args.prompt},
            )
        else:
            pipe, request = tiny_pipeline(device)
        pipe.to(device).set_progress_bar_config(disable=dist.get_rank() > 0 or not args.model)

        handle = parallel.apply_context_parallel(pipe.transformer, mesh, strategy=args.strategy)
        choice = apply_provider(pipe.transformer, args.provider)
        image = pipe(**request, generator=torch.Generator().manual_seed(0)).images[0]
        if not args.model:
            choice.remove()
            handle.remove()
            launch.say_difference(
                image, pipe(**request, generator=torch.Generator().manual_seed(0)).images[0]
            )
        elif dist.get_rank() == 0:
            image.save(args.output)


if __name__ == "__main__":
    main()
