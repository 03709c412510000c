"""A Wan video, with its tokens split over the ranks.

    torchrun --standalone --nproc-per-node 4 examples/parallel/wan.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers

Without --model it runs a tiny random pipeline, on a CPU too, and compares the result with one rank's.
"""

import launch
import torch
import torch.distributed as dist
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.utils import export_to_video
from torch.distributed.device_mesh import init_device_mesh

from attention_dispatch import apply_provider, install, parallel


def tiny_pipeline(device: str) -> tuple[WanPipeline, dict]:
    transformer = WanTransformer3DModel(
        num_attention_heads=6, attention_head_dim=24, text_dim=32, ffn_dim=64, num_layers=2
    )
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=transformer
    )
    request = {"height": 80, "width": 112, "num_frames": 9, "num_inference_steps": 2, "output_type": "latent"}
    request["prompt_embeds"], request["negative_prompt_embeds"] = torch.randn(2, 1, 16, 32).to(device)
    return pipe, request


def main() -> None:
    parser = launch.parser_for(__doc__)
    parser.add_argument("--model", help="a Wan text-to-video pipeline: a folder, or a name on the Hub")
    parser.add_argument("--prompt", default="A red kite over a windy beach")
    parser.add_argument("--output", default="wan.mp4")
    args = parser.parse_args()

    install()
    with launch.ranks() as device:
        if args.model:
            pipe = WanPipeline.from_pretrained(
                args.model, dtype={"vae": torch.float32, "default": torch.bfloat16}
            )
            request = {"prompt": args.prompt}
        else:
            pipe, request = tiny_pipeline(device)
        pipe.to(device).set_progress_bar_config(disable=dist.get_rank() > 0 or not args.model)

        def generate() -> torch.Tensor:
            return pipe(**request, generator=torch.Generator().manual_seed(0)).frames[0]

        on_one_rank = None if args.model else generate()
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for denoiser in filter(None, [pipe.transformer, pipe.transformer_2]):  # Wan 2.2 has two.
            parallel.apply_context_parallel(denoiser, mesh, strategy=args.strategy)
            apply_provider(denoiser, args.provider)
        video = generate()
        if on_one_rank is not None:
            launch.say_difference(video, on_one_rank)
        elif dist.get_rank() == 0:
            export_to_video(video, args.output, fps=16)


if __name__ == "__main__":
    main()
