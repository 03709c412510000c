"""Attention on slices compiles with no graph break, and is still right."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from attention_dispatch import (
    InvalidArguments,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    install,
    parallel,
)
from attention_dispatch.parallel.attention import compiled
from tests import reference
from tests.parallel import models
from tests.parallel.cases import FLOAT32_ROUNDING, check, summed
from tests.parallel.test_agreement import watching
from tests.parallel.worlds import forget_calls, mesh, on_ranks, own_device, world

pytestmark = pytest.mark.slow


def whole_graph(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@on_ranks(size=2)
def test_every_mask_under_ulysses():
    for mask in ("causal", "window", "key_mask", "documents", "packed", "block_sparse", "bias", "sinks"):
        ran = check(
            "ulysses", "zigzag", mask, length=21, kv_heads=2, provider="native_math", wrap=whole_graph
        )
        assert ran == ["native_math"]


@on_ranks(size=2)
def test_a_tangent_is_refused():
    q = torch.randn(1, 2, 8, 8)
    for strategy in ("ring", "ulysses"):
        attend = whole_graph(lambda key: attention_dispatch(q, key, q))
        with parallel.context_parallel(mesh(), strategy=strategy), forward_ad.dual_level():
            attend(q)
            pytest.raises(UnsupportedCall, attend, forward_ad.make_dual(q, q)).match("forward-mode")


@on_ranks(size=2)
def test_the_ring_prefixes_whole_keys_and_a_compiled_checkpoint():
    def checkpointed(attend):
        return whole_graph(lambda *slices: checkpoint(attend, *slices, use_reentrant=False))

    check("ring", "zigzag", "causal", length=21, wrap=whole_graph)
    check("ulysses", length=21, prefix=3, lse=False, wrap=checkpointed)
    check("ulysses", length=21, k_len=5, whole_keys=True, wrap=whole_graph)
    check(
        "ulysses",
        length=21,
        wrap=lambda attend: partial(checkpoint, whole_graph(attend), use_reentrant=False),
    )


@on_ranks(size=2)
def test_a_score_mod_breaks_the_graph_and_is_right():
    check("ulysses", mask="score_mod", length=21, wrap=partial(torch.compile, backend="eager"))


@pytest.mark.parametrize("strategy, backend", [("ulysses", "inductor"), ("ring", "inductor")])
@on_ranks(size=2)
def test_a_layer_that_enters_the_block_at_lengths_that_change_on_one_rank(strategy, backend):
    install()
    ranks, cp = mesh(), parallel.context_parallel(mesh())
    weight = torch.randn(3, 32, 32).div(6).to(own_device()).requires_grad_()

    def layer(x, weight, attend):
        q, k, v = ((x @ each).unflatten(2, (4, 8)).transpose(1, 2) for each in weight)
        return attend(q, k, v).transpose(1, 2).flatten(2) @ weight[0]

    def attend(*qkv):
        with parallel.context_parallel(ranks, strategy=strategy):
            return F.scaled_dot_product_attention(*qkv, is_causal=True)

    def exact(*qkv):
        return reference.attention(*qkv, causal=True)[0]

    on_slices = whole_graph(partial(layer, attend=attend), backend)
    forget_calls()
    for length in (16, 17, 18, 16, 16, 16, 16):
        x = torch.randn(2, length, 32).to(own_device())
        with watching() as events, attention_provider("native_math"):
            out = on_slices(cp.split(x, 1), weight)
        expected = layer(x.double(), weight.double(), exact)
        found, wanted = (torch.autograd.grad(y.square().sum(), weight)[0] for y in (out, expected))
        assert reference.relative_error(summed(found), wanted) < FLOAT32_ROUNDING
        assert reference.relative_error(out, cp.split(expected, 1)) < FLOAT32_ROUNDING
    assert events.index("notes") == len(events) - 1 > 0, events
    del out
    gc.collect()
    assert not compiled._graphs


@on_ranks(size=2)
def test_a_rank_with_no_tokens_still_takes_part():
    weight, x = torch.randn(8, 8).div(3).requires_grad_(), torch.randn(1, 2, 9, 8)
    own = x.split([0, 9], 2)[mesh().get_rank()].clone()

    def layer(x, weight, attend):
        return attend(*[x @ weight] * 3) @ weight

    on_slices = whole_graph(partial(layer, attend=attention_dispatch), "inductor")
    with parallel.context_parallel(mesh()) as cp:
        (found,) = torch.autograd.grad(on_slices(own, weight).square().sum(), weight)
        with torch.no_grad():
            out = cp.gather(on_slices(own, weight), 2)
    expected = layer(x.double(), weight.double(), lambda *qkv: reference.attention(*qkv)[0])
    (wanted,) = torch.autograd.grad(expected.square().sum(), weight)
    assert reference.relative_error(out, expected) < FLOAT32_ROUNDING
    assert reference.relative_error(summed(found), wanted) < FLOAT32_ROUNDING


@on_ranks(size=2)
def test_one_graph_serves_every_entry_and_mistakes_raise_on_all_ranks():
    graphs, q = [], torch.randn(1, 2, 8, 8)
    attend = whole_graph(
        lambda *qkv: attention_dispatch(*qkv) + 1, lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(3):
        with parallel.context_parallel(mesh()):
            attend(q, q, q)
    assert len(graphs) == 1
    with parallel.context_parallel(mesh()), pytest.raises(InvalidArguments, match="the same head size"):
        attend(q, q[..., : 8 - 4 * mesh().get_rank()], q)


def compile_each_block(name):
    model, inputs = getattr(models, name)()
    twin, graphs = copy.deepcopy(model), []
    torch.compiler.reset()
    for block in model.modules():
        if type(block).__name__.endswith("TransformerBlock"):
            block.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    models.check_model(model, inputs, "ulysses", twin=twin)
    return [graph.code.count("attention_dispatch.on_slices") for graph in graphs]


@pytest.mark.parametrize("name, calls", [("wan", 2), ("flux", 1)])
def test_a_planned_models_blocks_are_one_graph_each(name, calls):
    pytest.importorskip("diffusers")
    for counts in world(2).run(compile_each_block, name=name):
        assert set(counts) == {calls} and len(counts) <= 2


@on_ranks(size=2)
def test_dropout_and_autocast():
    q, identity = torch.randn(1, 2, 8, 8), torch.eye(16).expand(1, 2, 16, 16)
    with torch.autocast("cpu"), parallel.context_parallel(mesh()) as cp:
        value = cp.split(identity, 2).requires_grad_()
        attend = whole_graph(lambda value: attention_dispatch(q, q, value, dropout_p=0.5))
        out, again = attend(value), attend(value)
    assert out.dtype == torch.bfloat16 and 0.35 < (out == 0).float().mean() < 0.65 and not out.equal(again)
    out.sum().backward()
    column_sums = cp.gather(out.detach(), 2).double().sum(2)
    assert (
        reference.relative_error(cp.gather(value.grad, 2)[..., 0], column_sums) < torch.finfo(out.dtype).eps
    )
