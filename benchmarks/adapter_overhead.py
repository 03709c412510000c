"""What an adapter adds to calling its library directly, on the flux workload. Needs a GPU.

python benchmarks/adapter_overhead.py --json benchmarks/results/adapter-overhead.json
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from attention_dispatch import attention_dispatch, attention_provider, registry
from attention_dispatch.bench.results import Results
from attention_dispatch.bench.workloads import WORKLOADS, named
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.utils.environment import choose_device
from attention_dispatch.utils.timing import time_alternately

PROVIDERS = "native_cudnn native_flash native_efficient flex flash flash_3 flash_4 xformers sage"


def direct_call(provider: str, qkv: list[torch.Tensor]) -> Callable[[], Any]:
    """The library's own function, on views that are already in its layout."""
    qkv_blhd = [x.transpose(1, 2) for x in qkv]
    if provider in ("flash", "flash_3", "flash_4"):
        return partial(registry.load(provider).adapter.module.flash_attn_func, *qkv_blhd)
    if provider == "xformers":
        return partial(import_module("xformers.ops").memory_efficient_attention, *qkv_blhd)
    if provider == "sage":  # Version 1 overwrites its keys.
        query, key, value = qkv
        return partial(import_module("sageattention").sageattn, query, key.clone(), value)
    if provider == "fla":
        return partial(import_module("fla.ops.attn").parallel_attn, *qkv_blhd)
    if provider == "flex":
        flex = import_module("torch.nn.attention.flex_attention").flex_attention
        return partial(torch.compile(flex, dynamic=False), *qkv)
    return {
        "native_cudnn": partial(torch._scaled_dot_product_cudnn_attention, *qkv, None, False),
        "native_flash": partial(torch._scaled_dot_product_flash_attention, *qkv),
        "native_efficient": partial(torch._scaled_dot_product_efficient_attention, *qkv, None, False),
    }[provider]


def contenders(provider: str, qkv: list[torch.Tensor]) -> dict[str, Callable[[], Any]]:
    # fla has only causal attention.
    attend = partial(attention_dispatch, is_causal=provider == "fla", provider=provider)
    # As in a server, the adapter has met other lengths. A compiled one must not be the slower for it.
    for workload in named(["flux-lengths"]):
        attend(*(x[:, :, : workload.shape[2]].contiguous() for x in qkv))
    pair = {"direct": direct_call(provider, qkv), "adapter": partial(attend, *qkv)}
    for call in pair.values():
        call()
    return pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "providers", nargs="*", default=PROVIDERS.split(), help=f"default: {PROVIDERS}; or fla"
    )
    parser.add_argument("--json", type=output_file)
    args = parser.parse_args()
    device = choose_device("cuda")
    shape = WORKLOADS["flux"].shape
    qkv = [torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(3)]
    results = Results.of_script(device)
    with attention_provider("native", fallback="error"):
        for provider in args.providers:
            timings = time_alternately(contenders(provider, qkv), device, rounds=16, calls=10)
            fields = {name: timing._asdict() for name, timing in timings.items()}
            results.add(provider, f"{shape}, bfloat16", fields, shape=shape, passes="forward")
            results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
