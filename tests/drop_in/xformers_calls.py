"""Drawn calls in xformers' conventions, each with its meaning worked out here, pair by pair."""

import random

import torch

from tests import reference

# For each kind of bias: whether query `i` sees key `j` of a block with `shift` more keys than queries.
RULES = {
    "none": lambda i, j, shift, size: j >= 0,
    "causal": lambda i, j, shift, size: j <= i,
    "bottom right": lambda i, j, shift, size: j <= i + shift,
    "local": lambda i, j, shift, size: (j <= i) & (j > i - size),
    "local bottom right": lambda i, j, shift, size: (j <= i + shift) & (j > i + shift - size),
    "two-sided": lambda i, j, shift, size: (j >= i + shift - size) & (j <= i + shift + 2),
}
WHOLE = {
    "none": lambda biases, size: None,
    "causal": lambda biases, size: biases.LowerTriangularMask(),
    "bottom right": lambda biases, size: biases.LowerTriangularFromBottomRightMask(),
    "local bottom right": lambda biases, size: (
        biases.LowerTriangularFromBottomRightMask().make_local_attention(size)
    ),
    "two-sided": lambda biases, size: biases.LocalAttentionFromBottomRightMask(size, 2),
}
BLOCKS = {
    "none": lambda blocks, size: blocks,
    "causal": lambda blocks, size: blocks.make_causal(),
    "bottom right": lambda blocks, size: blocks.make_causal_from_bottomright(),
    "local": lambda blocks, size: blocks.make_local_attention(size),
    "local bottom right": lambda blocks, size: blocks.make_local_attention_from_bottomright(size),
}
PADDED = {
    "none": "BlockDiagonalPaddedKeysMask",
    "bottom right": "BlockDiagonalCausalWithOffsetPaddedKeysMask",
}
KINDS = [
    *(("whole", rule) for rule in WHOLE),
    ("tensor", "none"),
    ("tensor", "causal"),
    *((layout, rule) for layout in ("blocks", "cross blocks") for rule in BLOCKS),
    *(("padded", rule) for rule in PADDED),
]


class Call:
    """With `tame`, every query sees a key and lengths are multiples of 8, as the real kernels need."""

    def __init__(
        self, layout, rule, seed, *, heads=(2,), dim=8, longest=12, tame=False, device="cpu", dtype=None
    ):
        draw, self.layout, self.rule, self.device = random.Random(seed), layout, rule, device
        packed = layout not in ("whole", "tensor")
        count, step = (draw.randint(2, 4), 1) if packed else (1, 8 if tame else 1)
        least = 1 if tame or not packed else 0

        def lengths():
            return [draw.randint(least if n else 1, longest // step) * step for n in range(count)]

        self.q_lens = lengths()
        self.k_lens = self.q_lens if layout == "blocks" else lengths()
        if tame:
            self.k_lens = list(map(max, self.q_lens, self.k_lens))
        self.size, self.scale = draw.randint(1, longest // 2), draw.choice([None, 0.2])
        self.padding = longest + 1 if layout == "padded" else None

        blocks = []
        for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True):
            i, j = torch.meshgrid(torch.arange(q_len), torch.arange(self.padding or k_len), indexing="ij")
            blocks.append(RULES[rule](i, j, k_len - q_len, self.size) & (j < k_len))
        self.keep = torch.block_diag(*blocks).to(device)

        batch, (q_len, k_len), generator = (
            1 if packed else 2,
            self.keep.shape,
            torch.Generator().manual_seed(seed),
        )
        shapes = [(batch, length, *heads, dim) for length in (q_len, k_len, k_len)]
        shapes += [(batch, *heads, q_len, k_len)] if layout == "tensor" else []
        self.tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
        self.grad_out = torch.randn(shapes[0], generator=generator).to(device, dtype)

    def bias(self, biases, tensor=None):
        """From the module `attn_bias`, ours or the real one."""
        if self.layout == "whole":
            return WHOLE[self.rule](biases, self.size)
        if self.layout == "tensor":
            return tensor if self.rule == "none" else biases.LowerTriangularMask().add_bias(tensor)
        if self.layout == "padded":
            kind = getattr(biases, PADDED[self.rule])
            return kind.from_seqlens(self.q_lens, self.padding, self.k_lens, device=torch.device(self.device))
        blocks = biases.BlockDiagonalMask.from_seqlens(
            self.q_lens, self.k_lens, device=torch.device(self.device)
        )
        return BLOCKS[self.rule](blocks, self.size)

    def results(self, fmha, attend=None, grad=True):
        """The output, then the gradient of each tensor."""
        leaves = [x.clone().requires_grad_(grad) for x in self.tensors]
        bias = self.bias(fmha.attn_bias, *leaves[3:])
        out = (attend or fmha.memory_efficient_attention)(*leaves[:3], bias, scale=self.scale)
        return [out, *(torch.autograd.grad(out, leaves, self.grad_out) if grad else ())]

    def expected(self):
        leaves = [x.double().requires_grad_() for x in self.tensors]
        q, k, v = (x.movedim(1, -2) for x in leaves[:3])
        bias = leaves[3] if self.layout == "tensor" else None
        out = reference.attention(q, k, v, keep=self.keep, bias=bias, scale=self.scale)[0].movedim(-2, 1)
        return [out, *torch.autograd.grad(out, leaves, self.grad_out.double())]


def assert_close(actual, expected, limit):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        # A gradient that is truly zero, as with one key, is measured against an ordinary one.
        norm = theirs.double().norm().clamp_min(0.1 * theirs.numel() ** 0.5)
        assert (ours.double() - theirs.double()).norm() / norm < limit
