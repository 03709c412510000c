"""Repeated calls wait for nobody, and a call that only seems repeated is never wrong."""

import random
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from attention_dispatch import InvalidArguments, attention_dispatch, masks, parallel, record
from attention_dispatch.parallel.comm import agreement
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.ranks import Ranks
from tests import reference
from tests.parallel.cases import FLOAT32_ROUNDING, check, summed
from tests.parallel.worlds import forget_calls, mesh, mesh_for, on_ranks, own_device

every_strategy = pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid", "auto"])


@contextmanager
def watching():
    """Lists each start of a transfer, and each time that the host asks for the other ranks' notes."""
    events, start, post = [], Group.start, Ranks.post

    def watched_post(*arguments):
        read = post(*arguments)
        return lambda: (events.append("notes"), read())[1]

    with (
        mock.patch.object(Group, "start", lambda *arguments: (events.append("data"), start(*arguments))[1]),
        mock.patch.object(Ranks, "post", watched_post),
    ):
        yield events


def on_slices(cp, qkv, **arguments):
    return attention_dispatch(*[cp.split(x, 2) for x in qkv], provider="native_math", **arguments)


@pytest.mark.slow
@every_strategy
@on_ranks(size=4)
def test_a_repeated_call_queues_all_its_work_before_it_hears_from_the_others(strategy):
    qkv, ids = torch.randn(3, 1, 6, 41, 8).to(own_device()), torch.arange(41, device=own_device())[None] // 15
    for mask in (None, masks.causal(), masks.documents(ids)):
        forget_calls()
        for _ in range(3):
            with watching() as events, parallel.context_parallel(mesh_for(strategy), strategy=strategy) as cp:
                out = on_slices(cp, qkv, attn_mask=mask)
        assert events == ["data"] * max(len(events) - 1, 1) + ["notes"], (mask, events)
        keep = mask if mask is None else mask.to_dense(41, 41, device=own_device())
        expected, _ = reference.attention(*qkv, keep=keep)
        assert reference.relative_error(cp.gather(out, 2), expected) < FLOAT32_ROUNDING


@pytest.mark.slow
@every_strategy
@on_ranks(size=4)
def test_ranks_that_each_repeat_another_earlier_call_of_the_same_size_all_raise(strategy):
    cp, is_odd = parallel.context_parallel(mesh_for(strategy), strategy=strategy), dist.get_rank() % 2
    whole = torch.randn(3, 2, 6, 16, 8).to(own_device())
    first = partial(on_slices, cp, whole)
    for second, message in [
        (partial(on_slices, cp, whole, scale=0.5), "scale"),
        (partial(on_slices, cp, whole.reshape(3, 1, 6, 16, 16)), "the batch size"),
    ]:
        with cp:
            for call in (first, second, first, second):
                call()
            pytest.raises(InvalidArguments, second if is_odd else first).match(message)
            out = first()
        assert reference.relative_error(cp.gather(out, 2), reference.attention(*whole)[0]) < FLOAT32_ROUNDING


@pytest.mark.slow
@every_strategy
@on_ranks(size=4)
def test_a_length_may_change_on_one_rank_alone(strategy):
    size, device = dist.get_world_size(), own_device()
    for wrap in (lambda attend: attend, partial(partial, checkpoint, use_reentrant=False)):
        for last in (5, 5, 9, 5, 9, 9):
            lengths = [7] * (size - 1) + [last]
            call = {"length": sum(lengths), "lengths": lengths, "provider": "native_math", "device": device}
            check(strategy, mask="causal", wrap=wrap, recorded=False, **call)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(size=2)
def test_what_goes_by_position_never_meets_a_guessed_length(strategy):
    """From 17 tokens to 18 and back, the first rank's slice keeps its length."""

    def packed(length):
        mask = masks.packed(torch.tensor([0, 5, length]))
        return {"attn_mask": mask}, {"keep": mask.to_dense(length, length, device=own_device())}

    def key_ids(length):
        ids = torch.arange(length, device=own_device()) % 3
        return {"attn_mask": masks.documents(ids[:6], ids)}, {"keep": ids[:6, None] == ids}

    def score_mod(length):
        bias = torch.randn(length).to(own_device())
        return {"score_mod": lambda score, b, h, q, k: score + bias[k]}, {"bias": bias}

    for case in (packed, key_ids, score_mod):
        for length in (17, 17, 18, 18, 18, 17):
            (query, key, value), (arguments, meaning) = (
                torch.randn(3, 1, 2, length, 8).to(own_device()),
                case(length),
            )
            qkv = query[:, :, :6] if case is key_ids else query, key, value
            with parallel.context_parallel(mesh(), strategy=strategy) as cp:
                out = on_slices(cp, qkv, **arguments)
            expected = cp.split(reference.attention(*qkv, **meaning)[0], 2)
            assert reference.relative_error(out, expected) < FLOAT32_ROUNDING


@pytest.mark.slow
@on_ranks(size=2)
def test_a_rank_with_no_queries_for_whole_keys_joins_a_recompute():
    call = {"length": 9, "lengths": [0, 9], "k_len": 5, "whole_keys": True, "provider": "native_math"}
    check("ulysses", mask="key_mask", wrap=partial(partial, checkpoint, use_reentrant=False), **call)


@pytest.mark.slow
@on_ranks(size=2)
def test_no_run_in_vain_is_recorded():
    forget_calls()
    for length in (18, 18, 17):
        with parallel.context_parallel(mesh()) as cp, record() as calls:
            on_slices(cp, torch.randn(3, 1, 2, length, 8))
        assert [call.query_shape for call in calls] == [(1, 1, length, 8)]


@pytest.mark.slow
@every_strategy
@on_ranks(size=4)
def test_ranks_in_the_backward_of_different_calls_all_raise(strategy):
    cp = parallel.context_parallel(mesh_for(strategy), strategy=strategy)
    qkv, differs = torch.randn(3, 1, 6, 16, 8).to(own_device()).requires_grad_(), dist.get_rank() == 1
    attend = partial(on_slices, cp)
    for call in (attend, partial(checkpoint, attend, use_reentrant=False), lambda x: cp.gather(x, 3)):
        with cp:
            losses = [call(qkv * factor).square().sum() for factor in (1, 2)]
        pytest.raises(dist.DistError, losses[differs].backward).match("backward of different calls")
    with cp:
        out = attend(qkv)
    with watching() as events:
        (found,) = torch.autograd.grad(out.square().sum(), qkv)
    assert events.index("notes") == len(events) - 1 > 0, events
    (wanted,) = torch.autograd.grad(reference.attention(*qkv)[0].square().sum(), qkv)
    assert reference.relative_error(summed(found), wanted) < FLOAT32_ROUNDING


@pytest.mark.slow
@every_strategy
@on_ranks(size=4)
def test_ranks_whose_masks_hold_different_values_all_raise(strategy):
    qkv, index = torch.randn(3, 1, 6, 16, 8), torch.arange(16)[None]
    for make in [
        lambda n: masks.packed(torch.tensor([0, 4 + 3 * n, 12 - 2 * n, 16])),
        lambda n: masks.causal() & masks.documents(index.roll(n) // 4) & torch.zeros(16),
        lambda n: masks.block_sparse(torch.eye(4, dtype=torch.bool).roll(n, 0), 4),
        lambda n: masks.sliding_window(2) | (index == n),
        lambda n: index != n,
    ]:
        both = make(0), make(1)
        with parallel.context_parallel(mesh_for(strategy), strategy=strategy) as cp:
            for mask in both * 2:
                on_slices(cp, qkv, attn_mask=mask)
            with pytest.raises(InvalidArguments, match="the contents of the mask"):
                on_slices(cp, qkv, attn_mask=both[dist.get_rank() == 3])
    check(strategy, mask="documents", length=20)  # The ranks are still in step.


@pytest.mark.slow
@on_ranks(size=3)
def test_any_order_of_calls_is_right_though_the_history_overflows():
    forget_calls()
    calls = [
        partial(check, "ring", "zigzag", "causal", length=20),
        partial(check, "ring", "zigzag", "causal", length=21),
        partial(check, "ring", "contiguous", "documents", length=20),
        partial(check, "ring", "contiguous", "dense", length=20),
        partial(check, "ulysses", length=20, prefix=2),
        partial(check, "ulysses", length=20, k_len=5, whole_keys=True),
    ]
    with mock.patch.object(agreement, "_MOST_AGREEMENTS", 5):
        for call in random.Random(0).choices(calls, k=20):
            for _ in range(3):
                call(recorded=False, batch=1, heads=3)
    forget_calls()


@pytest.mark.slow
@on_ranks(size=2)
def test_the_ring_sees_each_masks_own_contents():
    qkv, index = torch.randn(3, 1, 2, 16, 8), torch.arange(16)[None]
    with parallel.context_parallel(mesh(), strategy="ring") as cp:
        for ids in (index // 8, index // 8, index % 2):
            keep = ids == ids.T
            for mask in [masks.documents(ids)] * 3 + [keep] * 3:
                error = reference.relative_error(
                    cp.gather(on_slices(cp, qkv, attn_mask=mask), 2), reference.attention(*qkv, keep=keep)[0]
                )
                assert error < FLOAT32_ROUNDING


@pytest.mark.slow
@on_ranks(size=2)
def test_ranks_whose_histories_differ_say_so():
    forget_calls()
    cp, tensor = parallel.context_parallel(mesh()), torch.zeros(2)
    cp.gather(tensor, 0)
    if dist.get_rank():
        forget_calls()
    pytest.raises(dist.DistError, cp.gather, tensor.double(), 0).match("out of step")
    forget_calls()


def test_a_models_calls_are_all_predicted_after_three_passes():
    calls = {name: SimpleNamespace(hashes=name) for name in "sxlg"}
    for one_pass in ("s", "sx" * 30 + "g", "llllls" * 10 + "gg"):
        history = agreement.History()
        for name in one_pass * 3:
            history.add(calls[name])
        for name in one_pass * 50:
            assert history.predicted() is calls[name]
            history.add(calls[name])
