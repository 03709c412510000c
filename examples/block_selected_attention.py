"""Block-selected sparse attention as a mask: each block of queries reads only its best blocks of keys.

Blocks are ranked by the product of a query and their mean key. A whole block of queries shares one choice, so
that kernels skip whole tiles. Its first query makes that choice: a mean over the block would let later tokens
steer what earlier ones see.

    python examples/block_selected_attention.py [PICTURE.png]
"""

import sys

import torch

from attention_dispatch import attention_dispatch, masks, record
from attention_dispatch.plotting import plot_mask


def select_blocks(query, key, block_size, top):
    """A causal mask in which each block of queries keeps its own block, and `top` earlier ones."""
    key_means = torch.stack([block.mean(2) for block in key.detach().split(block_size, 2)], 2)
    affinity = query.detach()[:, :, ::block_size] @ key_means.mT
    index = torch.arange(affinity.shape[-1], device=query.device)
    best = affinity.masked_fill(index >= index[:, None], -torch.inf).topk(min(top, len(index))).indices
    blocks = torch.zeros_like(affinity, dtype=torch.bool).scatter(-1, best, True) | (index == index[:, None])
    return masks.causal() & masks.block_sparse(blocks, block_size)


def main():
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    length, block_size, top = 2048, 128, 2
    # Each block has one of six topics, so that a few earlier blocks matter to it and the rest do not.
    topics = torch.randn(2, 6, 64)[:, torch.randint(6, (length // block_size,))].repeat_interleave(
        block_size, 1
    )
    query, key, value = (x.to(device, dtype) for x in topics + 0.5 * torch.randn(3, 1, 2, length, 64))

    mask = select_blocks(query, key, block_size, top)
    with record() as calls:
        out = attention_dispatch(query, key, value, attn_mask=mask)
    dense = attention_dispatch(query, key, value, is_causal=True)
    kept = mask.to_dense(length, length).float().mean() / ((length + 1) / (2 * length))
    print(f"provider: {calls[0].provider}")
    print(f"share of causal scores kept: {kept:.2f}")
    print(f"difference from dense attention: {(out - dense).norm() / dense.norm():.3f}")
    if len(sys.argv) > 1:
        plot_mask(mask, length).savefig(sys.argv[1])


if __name__ == "__main__":
    main()
