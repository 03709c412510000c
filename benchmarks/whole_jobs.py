"""Times ordinary jobs after a bare `install()`, against the same job without it, by the wall clock.

    pip install peft timm
    python benchmarks/whole_jobs.py --json benchmarks/results/jobs.json

Weights are random, at real width; the large models have fewer layers. A job whose lengths vary is also timed
at lengths that it has not seen, as "NAME-new-lengths".
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from attention_dispatch import install, uninstall
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.utils.environment import choose_device

NEW_TOKENS = 16


class Job(NamedTuple):
    """`step` takes a length, which is `length` in the steady state. It is ignored unless that `varies`."""

    description: str
    step: Callable[[int], object]
    length: int = 0
    varies: bool = False


def padded_batch(batch, length, vocabulary, device):
    """Tokens, and a mask that pads the rows on the right by up to two fifths."""
    lengths = torch.linspace(length, 0.6 * length, batch, device=device)
    keep = torch.arange(length, device=device) < lengths[:, None]
    return torch.randint(vocabulary, (batch, length), device=device), keep.long()


def training(model, loss_of, device):
    # The update is computed, but with no learning rate both contenders meet the same weights.
    optimiser = torch.optim.AdamW([x for x in model.train().parameters() if x.requires_grad], 0.0, fused=True)

    def step(length):
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(length)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def llama(depth):
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    config = LlamaConfig(**widths, num_key_value_heads=8, num_hidden_layers=depth or 8, pad_token_id=0)
    return LlamaForCausalLM(config).bfloat16()


def lora(device, depth, packed):
    from peft import LoraConfig, get_peft_model

    model = llama(depth)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))

    def loss_of(length):
        tokens, keep = padded_batch(1 if packed else 4, length, 32000, device)
        positions = torch.arange(length, device=device)[None] % 700
        layout = {"position_ids": positions} if packed else {"attention_mask": keep}
        return model(input_ids=tokens, labels=tokens, use_cache=False, **layout).loss

    batches = "4,096 packed tokens" if packed else "4 padded rows of 1,024"
    description = f"Llama LoRA with checkpointing, {batches}"
    return Job(description, training(model, loss_of, device), 4096 if packed else 1024, True)


def generate(device, depth, batch):
    model = llama(depth).eval()

    def step(length):
        tokens, keep = padded_batch(batch, length, 32000, device)
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        model.generate(tokens, attention_mask=keep.flip(1), do_sample=False, **counts)

    return Job(f"Llama generate, {'8 left-padded rows' if batch > 1 else 'one row'} of 512", step, 512, True)


def static_cache(device, depth):
    from transformers import StaticCache

    model = llama(depth).eval()
    cache = StaticCache(model.config, max_cache_len=1024)
    tokens, keep = padded_batch(8, 512, 32000, device)
    keep = torch.cat([keep.flip(1), torch.ones_like(keep)], 1)
    forward = torch.compile(model.forward, mode="reduce-overhead" if device.type == "cuda" else None)

    @torch.no_grad()
    def step(_):
        cache.reset()
        model(tokens, attention_mask=keep[:, :512], past_key_values=cache, logits_to_keep=1)
        for _ in range(4 * NEW_TOKENS):
            forward(tokens[:, :1], attention_mask=keep, past_key_values=cache)

    return Job("Llama decoding under reduce-overhead, 8 rows, a static cache of 1,024", step)


def bert(device, depth):
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(num_hidden_layers=depth or 12))

    def loss_of(length):
        tokens, keep = padded_batch(32, length, 30000, device)
        return model(tokens, attention_mask=keep, labels=tokens[:, 0] % 2).loss

    return Job("BERT training, 32 padded rows of 128", training(model, loss_of, device), 128, True)


def vision(device, depth, name):
    import timm

    timm.layers.set_fused_attn(True, experimental=True)  # Swin's is off by default.
    model, images = timm.create_model(name), torch.randn(2 if depth else 32, 3, 224, 224)
    return Job(f"timm {name} training, 32 images", training(model, lambda _: model(images).mean(), device))


def whisper(device, depth):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    heads = {"encoder_attention_heads": 20, "decoder_attention_heads": 20}
    sizes = {"d_model": 1280, "encoder_ffn_dim": 5120, "decoder_ffn_dim": 5120}
    config = WhisperConfig(**heads, **sizes, encoder_layers=depth or 8, decoder_layers=depth or 4)
    model, audio = (
        WhisperForConditionalGeneration(config).bfloat16().eval(),
        torch.randn(4, 80, 3000).bfloat16(),
    )
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return Job("Whisper generate, 4 clips", lambda _: model.generate(audio, **counts))


def sdxl(device, depth):
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=depth or (1, 2, 10),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    side = 16 if depth else 128
    inputs = torch.randn(2, 4, side, side).half(), 500, torch.randn(2, 77, 2048).half()
    model = model.half().eval()
    return Job("SDXL UNet, 1,024 px with guidance", torch.no_grad()(lambda _: model(*inputs)))


def hunyuan(device, depth):
    from diffusers import HunyuanVideoTransformer3DModel

    model = (
        HunyuanVideoTransformer3DModel(num_layers=depth or 2, num_single_layers=depth or 4).bfloat16().eval()
    )
    latents = torch.randn(1, 16, *((1, 8, 8) if depth else (9, 60, 104))).bfloat16()
    text, keep = torch.randn(1, 256, 4096).bfloat16(), (torch.arange(256) < 60)[None]
    inputs = (
        latents,
        torch.tensor([500.0]),
        text,
        keep,
        torch.randn(1, 768).bfloat16(),
        torch.tensor([6000.0]),
    )
    return Job("HunyuanVideo denoising step, 14,040 tokens", torch.no_grad()(lambda _: model(*inputs)))


JOBS = {
    "bert": bert,
    "vit": partial(vision, name="vit_base_patch16_224"),
    "swin": partial(vision, name="swin_tiny_patch4_window7_224"),
    "generate": partial(generate, batch=1),
    "generate-padded": partial(generate, batch=8),
    "whisper": whisper,
    "lora-padded": partial(lora, packed=False),
    "lora-packed": partial(lora, packed=True),
    "sdxl": sdxl,
    "hunyuan": hunyuan,
    "static-cache": static_cache,
}


def milliseconds(job, installed, length, device):
    if installed:
        install()
    start = time.perf_counter()
    job.step(length)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elapsed = time.perf_counter() - start
    if installed:
        uninstall()
    return 1e3 * elapsed


def compare(job, lengths, device):
    """A round for each length. The two take turns, and take turns to go first."""
    rounds = {"sdpa": [], "auto": []}
    for length, order in zip(lengths, itertools.cycle([("sdpa", "auto"), ("auto", "sdpa")]), strict=False):
        for contender in order:
            rounds[contender].append(milliseconds(job, contender == "auto", length, device))
    return {name: {"ms": statistics.median(own), "rounds_ms": own} for name, own in rounds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--depth", type=at_least(1), help="this many layers and smaller images, for a quick try"
    )
    parser.add_argument("--rounds", type=at_least(1), default=15)
    parser.add_argument("--json", type=output_file)
    args, device = parser.parse_args(), choose_device(None)
    results = Results.of_script(device)
    for name in args.jobs:
        torch.manual_seed(0)
        with device:  # Not while timing: it slows every call of torch.
            job = JOBS[name](device, args.depth)
        compare(job, [job.length] * min(args.rounds, 2), device)  # These compile.
        results.add(name, job.description, compare(job, [job.length] * args.rounds, device))
        if job.varies:
            # `generate` meets the lengths that follow its prompt's, too.
            unseen = [job.length - (NEW_TOKENS + 1) * number for number in range(1, min(args.rounds, 7) + 1)]
            results.add(f"{name}-new-lengths", job.description, compare(job, unseen, device))
        results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
