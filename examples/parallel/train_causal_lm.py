"""Trains a small Llama on the bytes of Python's own documentation, with each sequence split over ranks.

    torchrun --standalone --nproc-per-node 4 examples/parallel/train_causal_lm.py --replicas 2

The ranks form `replicas` groups. Each group takes its own sequences, and its ranks share each of them. The
losses are those of one process on the whole batch, however the ranks are arranged. It also runs on a CPU.
"""

from pydoc_data.topics import topics

import launch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

from attention_dispatch import apply_provider, install, parallel


def small_llama(width: int, layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = LlamaConfig(
        vocab_size=256, num_attention_heads=8, num_key_value_heads=2, use_cache=False, **sizes
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation="attention_dispatch")


def main() -> None:
    parser = launch.parser_for(__doc__)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--wrapper", default="fsdp", choices=["fsdp", "ddp"])
    parser.add_argument("--batch", type=int, default=2, help="over all replicas")
    parser.add_argument("--length", type=int, help="default: 32768 on GPUs, 251 on a CPU")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    install()
    with launch.ranks() as device:
        size, on_gpus = dist.get_world_size(), device == "cuda"
        if args.replicas < 1 or size % args.replicas or args.batch % args.replicas:
            parser.error(f"--replicas must divide the {size} ranks and the batch of {args.batch}")
        mesh = init_device_mesh(device, (args.replicas, size // args.replicas), mesh_dim_names=("dp", "cp"))
        model = (small_llama(1024, 8) if on_gpus else small_llama(64, 2)).to(device)
        model.gradient_checkpointing_enable()
        apply_provider(model, args.provider)
        # Zigzag evens out the causal work. Each rank keeps its slice of the logits, and gets the whole loss.
        parallel.apply_context_parallel(
            model, mesh["cp"], strategy=args.strategy, layout="zigzag", gather_logits=False
        )

        # Gradients must be averaged over the context ranks too, as over the replicas.
        if args.wrapper == "fsdp":  # Given every rank, FSDP2 does both.
            everyone = init_device_mesh(device, (size,))
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=everyone)
        else:  # This DDP averages over the replicas only, so `average_gradients` follows.
            model = DistributedDataParallel(model, process_group=mesh["dp"].get_group())

        text = torch.tensor(list("".join(topics.values()).encode()))
        windows = text.unfold(0, args.length or (32768 if on_gpus else 251), 1)
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpus else 3e-3)
        sampler = torch.Generator().manual_seed(0)
        for step in range(args.steps):
            batch = windows[torch.randint(len(windows), (args.batch,), generator=sampler)]
            tokens = batch.chunk(args.replicas)[mesh["dp"].get_local_rank()].to(device)
            with torch.autocast(device, torch.bfloat16, enabled=on_gpus):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            if args.wrapper == "ddp":
                parallel.average_gradients(model, mesh["cp"])
            optimiser.step()
            optimiser.zero_grad()
            mean_loss = loss.detach() / size
            dist.all_reduce(mean_loss)
            launch.say(f"step {step}: loss {mean_loss:.5f}")


if __name__ == "__main__":
    main()
