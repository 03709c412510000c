"""`sparse` on the CPU, where its PyTorch twin runs."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

from attention_dispatch import InvalidArguments, attention_dispatch, audit, explain, masks, record
from attention_dispatch.tuning.race import choose_candidates
from tests import reference, sparse_checks
from tests.sparse_checks import CASES, clustered, run, sparse


def inputs(length=900, dim=16):
    return clustered(1, 1, 1, length, length, dim, torch.float32, "cpu")


@pytest.mark.parametrize("precision", ["exact", "fp8"])
@pytest.mark.parametrize("name", CASES)
def test_it_matches_float64(name, precision):
    sparse_checks.check(CASES[name], precision, torch.float32, "cpu")


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_match_float64(seed):
    sparse_checks.check(sparse_checks.random_case(seed), "exact", torch.float32, "cpu")


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_hidden_keys_reach_no_row(precision):
    sparse_checks.check_hidden_keys(precision, torch.float32, "cpu")


@pytest.mark.parametrize("spoilt", [1, 2])
def test_a_later_nan_reaches_no_earlier_row(spoilt):
    qkv = list(inputs())
    before = run(*qkv, is_causal=True)[0]
    qkv[spoilt][:, :, 200] = math.nan
    after = run(*qkv, is_causal=True)[0]
    assert torch.equal(after[:, :, :200], before[:, :, :200]) and after[:, :, 200:].isnan().all()


@pytest.mark.parametrize("options", [{"top_p": 1}, {"density": 1}, {"density": 0.1, "dense_prefix": 900}])
def test_with_every_block_kept_it_is_exact(options):
    q, k, v = inputs()
    out, _ = run(30 * q, k, v, precision="exact", **options)
    assert reference.relative_error(out, reference.attention(30 * q, k, v)[0]) < 1e-5


def test_dense_tokens_are_exact_as_queries():
    q, k, v = inputs()
    out, exact = (
        run(q, k, v, precision="exact", density=0.1, dense_suffix=5)[0],
        reference.attention(q, k, v)[0],
    )
    assert reference.relative_error(out[:, :, -5:], exact[:, :, -5:]) < 1e-5
    assert reference.relative_error(out[:, :, :768], exact[:, :, :768]) > 1e-3


@pytest.mark.parametrize("spoilt", range(3))
def test_a_nan_reaches_the_rows_that_it_does_in_exact_attention(spoilt):
    qkv = inputs()
    qkv[spoilt][0, 0, 300, 0] = math.nan
    out, _ = run(*qkv, precision="exact", density=0.1)
    assert torch.equal(out.isnan().any(3), reference.attention(*qkv)[0].isnan().any(3))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"attn_mask": torch.ones(900, 900, dtype=torch.bool)}, "pass a key mask"),
        ({"attn_mask": torch.zeros(900)}, "a float mask"),
        ({"attn_mask": masks.documents(torch.arange(900) // 99)}, "a structured mask"),
        ({"dropout_p": 0.1}, "dropout"),
        ({"softcap": 5.0}, "softcap"),
        ({"grad": True}, "torch.no_grad()"),
    ],
)
def test_it_declines(arguments, words):
    arguments = dict(arguments)
    q, k, v = inputs()
    q = q.requires_grad_(arguments.pop("grad", False))
    declined = explain(q, k, v, **arguments, provider="sparse", attention_kwargs={"min_seq": 0}).declined
    assert words in declined["sparse"]


def test_few_queries_or_keys_move_on_with_no_warning():
    q, k, v = inputs()
    with warnings.catch_warnings(), record() as calls:
        warnings.simplefilter("error")
        for rows, keys in ((900, 900), (899, 900), (900, 899)):
            qkv = q[:, :, :rows], k[:, :, :keys], v[:, :, :keys]
            attention_dispatch(*qkv, provider="sparse", attention_kwargs={"min_seq": 900})
    assert [call.provider for call in calls] == ["sparse", "native", "native"]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"top_p": 0.9, "density": 0.5}, "pass only one"),
        ({"top_p": 90}, "top_p"),
        ({"density": math.nan}, "density"),
        ({"precision": "fp4"}, "exact"),
        ({"dense_prefix": -1}, "dense_prefix"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InvalidArguments, match=words):
        sparse(*inputs(8), **options)


def test_it_is_tuned_only_with_an_error_budget():
    assert "sparse" in choose_candidates(None, 0.1) and "sparse" not in choose_candidates(None, 0)


@pytest.mark.slow
def test_one_compiled_graph_serves_each_length():
    compiled = torch.compile(sparse, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length in (("default", 700), ("fail_on_recompile", 900)):
        call, options = (*inputs(length), torch.arange(length) % 7 > 0), {"is_causal": True, "density": 0.5}
        with torch.compiler.set_stance(stance):
            found = compiled(*call, **options)
        assert all(map(torch.equal, found, run(*call, **options)))


def test_the_audit_shows_the_share_skipped():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v)

    model, qkv = Layer(), inputs(1024)
    with audit(model, "sparse", density=0.5, min_seq=0) as report:
        model(*qkv)
    assert report.skipped == {"": 0.5} and "50%" in str(report).splitlines()[1]
    error = reference.relative_error(run(*qkv, density=0.5)[0], reference.attention(*qkv)[0])
    assert report.errors[""] == pytest.approx(error, rel=1e-3)
