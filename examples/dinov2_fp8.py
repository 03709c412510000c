"""DINOv2 with its real weights, on eight real photos, with every attention layer in 8 bits.

On a GPU this runs `fp8` at 5,477 tokens a photo. On a CPU it previews the accuracy with `fp8_emulated`.

    pip install '.[examples]'
    python examples/dinov2_fp8.py [--model NAME_OR_FOLDER] [--size PIXELS] [--json FILE]
"""

import argparse

import skimage.data
import torch
import torch.nn.functional as F
from transformers import AutoModel

from attention_dispatch import attention_provider, install, record
from attention_dispatch.bench.results import Results
from attention_dispatch.utils.environment import choose_device
from attention_dispatch.utils.timing import time_alternately

# The colour photos that scikit-image ships. Its `skimage.data` documentation credits each one.
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry", "retina")
# ImageNet's statistics, which DINOv2 was trained with.
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def load_photos(size: int) -> torch.Tensor:
    arrays = [*(getattr(skimage.data, name)() for name in PHOTOS), skimage.data.stereo_motorcycle()[0]]
    photos = [((torch.tensor(array) / 255 - MEAN) / STD).permute(2, 0, 1)[None] for array in arrays]
    return torch.cat([F.interpolate(photo, (size, size), mode="bicubic", antialias=True) for photo in photos])


@torch.no_grad()
def main() -> None:
    device = choose_device(None)
    provider, size, dtype = (
        ("fp8", 1036, torch.float16) if device.type == "cuda" else ("fp8_emulated", 224, torch.bfloat16)
    )
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="facebook/dinov2-small", help="a Hub name, or a folder")
    parser.add_argument("--size", type=int, default=size, help="pixels a side; a token is 14 x 14")
    parser.add_argument("--json", help="also save the figures here")
    args = parser.parse_args()

    model = AutoModel.from_pretrained(args.model, attn_implementation="sdpa", dtype=dtype).to(device)
    photos = load_photos(args.size).to(device, dtype)

    def with_sdpa() -> torch.Tensor:
        with attention_provider("native"):
            return model(photos).last_hidden_state

    def with_8_bits() -> torch.Tensor:
        with attention_provider(provider, fallback="error", min_seq=0):
            return model(photos).last_hidden_state

    install()
    expected = with_sdpa()
    with record() as calls:
        features = with_8_bits()
    assert [call.provider for call in calls] == [provider] * model.config.num_hidden_layers, str(calls)

    # The first token is the class token; the rest are patches.
    cosines = F.cosine_similarity(features[:, 1:].float(), expected[:, 1:].float(), dim=-1)
    timings = time_alternately({"sdpa": with_sdpa, provider: with_8_bits}, device, budget_s=0.5)
    fields = {name: timing._asdict() for name, timing in timings.items()}
    figures = {"patch cosine": cosines.mean().item(), "cosine by photo": cosines.mean(1).tolist()}
    fields[provider] |= {"provider": calls[0].provider, "figures": figures}
    results, shape = Results.of_script(device), calls[0].query_shape
    results.add("dinov2", f"{args.model}, {shape[2]:,} tokens, {str(dtype).removeprefix('torch.')}", fields)
    print(calls, results, sep="\n\n")
    results.save(args.json)


if __name__ == "__main__":
    main()
