"""Runs an agreed call. Ring and Ulysses are the hybrid with one of its two groups left out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attention_dispatch.backends.lowering.flex_mods import holds_parameters
from attention_dispatch.dispatch import execution
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.masks.parts import trimmed
from attention_dispatch.parallel.attention import schedule
from attention_dispatch.parallel.attention.blocks import shifted
from attention_dispatch.parallel.attention.call import SplitCall
from attention_dispatch.parallel.attention.dropout import seeded
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.ring import Ring
from attention_dispatch.parallel.attention.traffic import plan_traffic
from attention_dispatch.parallel.attention.ulysses import Ulysses
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, length, located
from attention_dispatch.parallel.comm.ranks import Ranks
from attention_dispatch.request import Request, Result
from attention_dispatch.scope.state import Choice


class Settings(NamedTuple):
    """What one rank runs a call with. With `fixed_mask`, its note tells which blocks the mask hides."""

    choice: Choice
    seed: int | None
    sm_margin: int
    fixed_mask: bool


def ring_size_for_auto(request: Request, size: int, choice: Choice) -> int:
    """Ulysses runs large kernels and merges nothing, so it takes as many ranks as the heads divide among."""
    if request.heads % size == 0:
        return 1
    first = next((step for step in execution.chain_of(choice).steps if step.problem is None), None)
    if first is not None and hasattr(first.adapter, "share_skipped"):  # It chooses among a whole row's keys.
        return 1
    gives_lse = first is None or "lse" in getattr(first.adapter, "FEATURES", ())
    return size // math.gcd(request.heads, size) if gives_lse and not holds_parameters(request) else 1


def attend(call: SplitCall, ranks: Ranks, ring: Group, ulysses: Group, settings: Settings) -> Result:
    request, masking, kept = call.request, call.masking, call.agreement.kept
    if request.batch * request.heads * request.value_dim * masking.q_len * masking.k_len == 0:
        return _nothing(request, masking)
    if call.agreement.is_new:
        all_keys = ranks.pooled(call.k_spans, ulysses)
        kept["rows"] = ranks.pooled(call.q_spans, ulysses)[ranks.rank]
        kept["keys"] = [all_keys[peer] for peer in ranks.along(ring)]
        if ulysses.size > 1:
            spans = ([each[peer] for peer in ranks.along(ulysses)] for each in (call.q_spans, call.k_spans))
            kept["ulysses"] = Ulysses(ulysses.rank, request, *spans)
    all_to_all = kept.get("ulysses")
    if all_to_all is not None:
        request, masking = all_to_all.scatter(ulysses, request), masking.for_heads(all_to_all.heads)
    if ring.size == 1:
        result = _local(call, ranks, lambda: _on_all_keys(request, masking, kept["rows"], settings))
    else:
        result = _ring_for(call, ranks, ring, request, masking, settings).attend(request, masking)
    return result if all_to_all is None else all_to_all.collect(ulysses, call.request, result)


def attend_whole_keys(call: SplitCall, ranks: Ranks, settings: Settings) -> Result:
    rows = call.q_spans[ranks.rank]
    return _local(call, ranks, lambda: _on_all_keys(call.request, call.masking, rows, settings))


def _local(call: SplitCall, ranks: Ranks, step: Callable[[], Result]) -> Result:
    """In a new call, a provider that fails on one rank stops them all."""
    if call.agreement.is_new:
        return ranks.together(lambda: (step(), None), call.request.device)[0]
    return step()


def _ring_for(
    call: SplitCall, ranks: Ranks, group: Group, request: Request, masking: Masking, settings: Settings
) -> Ring:
    agreement, kept = call.agreement, call.agreement.kept
    if agreement.is_new:
        agreement.varies = masking.has_tensors and not settings.fixed_mask

    def plan() -> tuple[schedule.Schedule, Any]:
        earlier = None if agreement.varies else kept.get("schedule")
        own = schedule.plan(group, request, masking, kept["rows"], kept["keys"], settings.choice, earlier)
        return own, [int(bool(pieces)) for pieces in own.steps]

    if agreement.is_new or agreement.varies:
        kept["schedule"], notes = ranks.together(plan, request.device)
        if notes != kept.get("busy"):
            # All rings take the same steps, since they may share a communicator.
            steps = [step for step in range(1, group.size) if any(note[step] for note in notes)]
            busy, k_lens = [notes[peer] for peer in ranks.along(group)], [*map(length, kept["keys"])]
            kept["traffic"] = plan_traffic(group, [0, *steps], busy, k_lens, request.key, request.value)
            kept["busy"] = notes
    else:
        kept["schedule"], _ = plan()
    return Ring(group, kept["schedule"].steps, kept["traffic"], settings.seed, settings.sm_margin)


def _on_all_keys(request: Request, masking: Masking, rows: Spans, settings: Settings) -> Result:
    if request.is_empty:
        return _nothing(request, masking)
    keys, choice = (range(masking.k_len),), settings.choice
    with seeded(request.device, settings.seed):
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
    if request.band not in (OPEN, CAUSAL) or any([x is not None for x in request.tensors[3:6]]):
        return execution.run_step(execution.choose(request, choice), request)
    # As an ordinary call, whose plan is kept.
    found = execution.run(schedule.as_arguments(request), choice, execution.chain_of(choice))
    return Result(*found) if request.return_lse else Result(found)


def _nothing(request: Request, masking: Masking) -> Result:
    """The result where there are no scores. It joins the graph, since every rank's backward must run."""
    wide = torch.promote_types(request.dtype, torch.float32)
    inputs = [x for x in (*request.qkv, masking.bias, request.sinks) if x is not None]
    zero = torch.stack([x[:0].sum(dtype=wide) for x in inputs]).sum()
    rows = request.query.shape[:3]
    logits = -math.inf if request.sinks is None else request.sinks.to(wide)[:, None]
    out = request.query.new_zeros((*rows, request.value_dim)) + zero.to(request.dtype)
    return Result(out, zero.expand(rows) + logits)
