"""The answers to the puzzles. Each replaces the notebook's cell that defines its name."""

import math

import torch
from attention_dispatch.request import Result

from memory import Memory


def stable_softmax(x, out, block):
    starts = range(0, len(x), block)
    top = max(x.load(i, block).max() for i in starts)
    total = sum((x.load(i, block) - top).exp().sum() for i in starts)
    for i in starts:
        out.store(i, (x.load(i, block) - top).exp() / total)


def running_softmax(x, out, block):
    top, total = torch.tensor(-math.inf), 0.0
    for i in range(0, len(x), block):
        scores = x.load(i, block)
        new_top = torch.maximum(top, scores.max())
        total = total * (top - new_top).exp() + (scores - new_top).exp().sum()
        top = new_top
    for i in range(0, len(x), block):
        out.store(i, (x.load(i, block) - top).exp() / total)


def tiled_attention(q, k, v, out, lse, scale, block):
    for i in range(0, len(q), block):
        queries = q.load(i, block)
        top, total, weighted = torch.tensor(-math.inf), 0.0, 0.0
        for j in range(0, len(k), block):
            scores = queries @ k.load(j, block).mT * scale
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            shrink, weights = (top - new_top).exp(), (scores - new_top).exp()
            total = total * shrink + weights.sum(-1, keepdim=True)
            weighted = weighted * shrink + weights @ v.load(j, block)
            top = new_top
        out.store(i, weighted / total)
        lse.store(i, top + total.log())


def causal_attention(q, k, v, out, lse, scale, block):
    for i in range(0, len(q), block):
        queries = q.load(i, block)
        top, total, weighted = torch.tensor(-math.inf), 0.0, 0.0
        for j in range(0, min(i + block, len(k)), block):
            scores = queries @ k.load(j, block).mT * scale
            if j == i:
                future = torch.ones_like(scores, dtype=torch.bool).triu(1)
                scores = scores.masked_fill(future, -math.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            shrink, weights = (top - new_top).exp(), (scores - new_top).exp()
            total = total * shrink + weights.sum(-1, keepdim=True)
            weighted = weighted * shrink + weights @ v.load(j, block)
            top = new_top
        out.store(i, weighted / total)
        lse.store(i, top + total.log())


def merge(out_a, lse_a, out_b, lse_b, out, lse, block):
    for i in range(0, len(out), block):
        a, b = lse_a.load(i, block), lse_b.load(i, block)
        both = torch.logaddexp(a, b)
        base = both.masked_fill(both == -math.inf, 0)  # -inf minus -inf would be NaN.
        out.store(i, (a - base).exp() * out_a.load(i, block) + (b - base).exp() * out_b.load(i, block))
        lse.store(i, both)


class MyFlash:
    FEATURES = frozenset({"causal", "gqa", "lse"})

    def decline(self, request, options):
        if extra := request.features - self.FEATURES:
            return f"can't honour {', '.join(sorted(extra))}; use provider 'auto'"
        return None

    def run(self, request, options):
        wide = torch.promote_types(request.dtype, torch.float32)
        q, k, v = (x.to(wide) for x in request.qkv)
        k, v = (x.repeat_interleave(request.heads // request.kv_heads, 1) for x in (k, v))

        def launch(kernel, *inputs, **settings):
            out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1)
            kernel(*map(Memory, (*inputs, out, lse)), **settings, block=128)
            return out, lse

        if "causal" in request.features:
            out, lse = launch(causal_attention, q, k, v, scale=request.scale)
        elif request.q_len == 1 and request.k_len > 1:
            halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
            a, b = (launch(tiled_attention, q, *half, scale=request.scale) for half in halves)
            out, lse = launch(merge, *a, *b)
        else:
            out, lse = launch(tiled_attention, q, k, v, scale=request.scale)
        return Result(out.to(request.dtype), lse[..., 0])
