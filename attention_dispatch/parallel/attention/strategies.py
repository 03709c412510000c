"""Runs an agreed call. Ring and Ulysses are the hybrid with one of its two groups left out."""

import math
from typing import Any

import torch

from attention_dispatch.backends.lowering.flex_mods import holds_parameters
from attention_dispatch.dispatch import execution
from attention_dispatch.masks.band import OPEN
from attention_dispatch.masks.parts import trimmed
from attention_dispatch.parallel.attention import schedule
from attention_dispatch.parallel.attention.blocks import shifted
from attention_dispatch.parallel.attention.call import SplitCall
from attention_dispatch.parallel.attention.dropout import draw_seed, seeded
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.ring import Ring
from attention_dispatch.parallel.attention.ulysses import Ulysses
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, length, located
from attention_dispatch.parallel.comm.ranks import Ranks
from attention_dispatch.request import Request, Result
from attention_dispatch.scope.state import Choice


def prefers_ring(request: Request, size: int, choice: Choice) -> bool:
    """Ulysses runs one large kernel and merges nothing, but leaves ranks idle unless the heads divide."""
    if request.heads % size == 0:
        return False
    first = next((step for step in execution.chain_of(choice).steps if step.problem is None), None)
    gives_lse = first is None or "lse" in getattr(first.adapter, "FEATURES", ())
    return gives_lse and not holds_parameters(request)


def attend(call: SplitCall, ranks: Ranks, ring: Group, ulysses: Group, choice: Choice) -> Result:
    request, masking = call.request, call.masking
    if request.batch * request.heads * request.value_dim * masking.q_len * masking.k_len == 0:
        return _nothing(request, masking)
    seed = draw_seed(request, ranks.rank)
    all_to_all = None
    if ulysses.size > 1:
        peers = ranks.along(ulysses)
        all_to_all = Ulysses(
            ulysses, request, [call.q_spans[n] for n in peers], [call.k_spans[n] for n in peers]
        )
        request, masking = all_to_all.scatter(), masking.for_heads(all_to_all.heads)
    rows, all_keys = ranks.pooled(call.q_spans, ulysses)[ranks.rank], ranks.pooled(call.k_spans, ulysses)

    if ring.size == 1:
        result, _ = ranks.together(lambda: (_on_all_keys(request, masking, rows, choice, seed), None))
    else:
        k_spans = [all_keys[peer] for peer in ranks.along(ring)]

        def plan() -> tuple[schedule.Schedule, Any]:
            steps = schedule.plan(ring, request, masking, rows, k_spans, choice)
            return steps, [int(bool(tasks)) for tasks in steps]

        steps, notes = ranks.together(plan)
        busy = [notes[peer] for peer in ranks.along(ring)]
        result = Ring(ring, steps, busy, [length(spans) for spans in k_spans], seed).attend(request, masking)
    return result if all_to_all is None else all_to_all.collect(result)


def attend_whole_keys(call: SplitCall, ranks: Ranks, choice: Choice) -> Result:
    seed = draw_seed(call.request, ranks.rank)
    rows = call.q_spans[ranks.rank]
    return ranks.together(lambda: (_on_all_keys(call.request, call.masking, rows, choice, seed), None))[0]


def _on_all_keys(request: Request, masking: Masking, rows: Spans, choice: Choice, seed: int | None) -> Result:
    if request.is_empty:
        return _nothing(request, masking)
    keys = (range(masking.k_len),)
    with seeded(request.device, seed):
        if masking.band.is_open:
            return _serve(masking.applied(request, rows, keys, OPEN), choice)
        results = []
        for span, place in zip(rows, located(rows, rows), strict=True):  # A band holds over one run of rows.
            band = trimmed(shifted(masking.band, span.start), len(span), masking.k_len)
            query = schedule.part(request.query, place)
            results.append(_serve(masking.applied(request, (span,), keys, band, query=query), choice))
    if len(results) == 1:
        return results[0]
    outs, lses = zip(*results, strict=True)
    return Result(torch.cat(outs, 2), torch.cat(lses, 2) if request.return_lse else None)


def _serve(request: Request, choice: Choice) -> Result:
    return execution.run_step(execution.choose(request, choice), request)


def _nothing(request: Request, masking: Masking) -> Result:
    """The result where there are no scores. It joins the graph, since every rank's backward must run."""
    wide = torch.promote_types(request.dtype, torch.float32)
    inputs = [x for x in (*request.qkv, masking.bias, request.sinks) if x is not None]
    zero = torch.stack([x[:0].sum(dtype=wide) for x in inputs]).sum()
    rows = request.query.shape[:3]
    logits = -math.inf if request.sinks is None else request.sinks.to(wide)[:, None]
    out = request.query.new_zeros((*rows, request.value_dim)) + zero.to(request.dtype)
    return Result(out, zero.expand(rows) + logits)
