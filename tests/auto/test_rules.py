"""The rows of `auto` on each family of GPUs. They read no values, so fake tensors will do."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import explain, request
from attention_dispatch.auto import rules
from attention_dispatch.dispatch import selection
from attention_dispatch.dispatch.normalise import normalise
from attention_dispatch.scope.chains import default_step

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def hopper():
    """A CPU build of torch can't say which of its kernels a GPU would run."""
    with (
        mock.patch.dict(request._generations, {0: 90}),
        mock.patch("attention_dispatch.backends.native_cudnn._cudnn_version", return_value=91900),
        mock.patch("attention_dispatch.auto.sdpa_layout.order_of", return_value=None),
        mock.patch("attention_dispatch.compat.torch_names.fused_sdp_choice"),
        mock.patch("attention_dispatch.backends.native_flash.plan", return_value=None),
    ):
        yield


def explained(q_len, k_len, *, batch=1, dim=128, dtype=torch.bfloat16, grad=False, masked=False, **arguments):
    with FakeTensorMode():
        q, k = (
            torch.empty(batch, 24, n, dim, dtype=dtype, device="cuda:0").requires_grad_(grad)
            for n in (q_len, k_len)
        )
        keep = torch.empty(1, 1, q_len, k_len, dtype=torch.bool, device="cuda:0") if masked else None
        return explain(q, k, k, keep, **arguments)


def chosen(*sizes, **call):
    return explained(*sizes, **call).provider


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("sizes", [(1, 4096), (4, 4096), (128, 128), (704, 704), (32768, 512), (4096, 4096)])
def test_on_hopper_eager_calls_reach_cudnn_only_where_we_have_no_good_kernel(sizes, dim, grad):
    assert chosen(*sizes, dim=dim, grad=grad) == "triton"
    assert chosen(4096, 4096, dim=192) == "native"


def test_on_hopper_a_batch_goes_to_cudnn_where_that_is_faster():
    assert chosen(197, 197, batch=64, dim=64) == chosen(4096, 77, batch=4) == "native"
    assert chosen(197, 197, batch=2, dim=64) == "triton"  # The host sets the pace.
    assert [chosen(1024, 1024, batch=batch, dim=48) for batch in (2, 3)] == ["triton", "native"]
    assert chosen(512, 512, batch=2, dim=256) == "native"
    for ours in ({"grad": True}, {"is_causal": True}, {"masked": True}):
        assert chosen(197, 197, batch=64, dim=64, **ours) == "triton"
    assert chosen(1, 1500, batch=8, dim=64) == chosen(1024, 1024, batch=8) == "triton"
    assert chosen(4096, 4096, batch=4, dim=64) == chosen(129, 129, dim=512) == "triton"
    assert chosen(128, 128, dim=512) == "native" and chosen(128, 128, dim=512, grad=True) == "triton"


@pytest.mark.parametrize("generation", [80, 89, 100])
def test_other_gpus_get_our_kernels_only_where_they_are_clearly_ahead(generation):
    request._generations[0] = generation
    assert chosen(16, 16, batch=64) == chosen(704, 704, dim=256, masked=True, grad=True) == "triton"
    assert chosen(16, 16) != "triton" and chosen(704, 704, dim=512) == "native"
    for unproven in ({"dim": 256}, {"dtype": torch.float32}):
        assert chosen(704, 704, masked=True, **unproven) == "native_efficient"


def test_what_cudnn_would_not_get_stays_on_sdpa():
    assert chosen(4096, 4096, dtype=torch.float32) == chosen(128, 128, dim=520) == "native"
    for generation in (80, 89, 120):
        request._generations[0] = generation
        assert chosen(4096, 4096) == chosen(1, 500) == chosen(704, 704, grad=True) == "native"
        assert chosen(704, 704, masked=True) == "triton"


def test_no_call_changes_a_later_one():
    first = chosen(1, 99), chosen(99, 99)
    for length in range(100, 120):
        assert (chosen(1, length), chosen(length, length)) == first
    assert (chosen(1, 99), chosen(99, 99)) == first


@pytest.mark.parametrize("generation", [100, 103])
def test_blackwell_takes_flash_4_where_it_is_installed(generation):
    request._generations[0] = generation
    without = explained(4096, 4096)
    assert without.provider == "native" and "flash_4" in without.passed_over
    assert chosen(1, 500) == chosen(704, 704, grad=True) == "native_flash"
    usable = default_step("flash_4")._replace(problem=None, adapter=mock.Mock(decline=lambda *_: None))
    with mock.patch.object(
        selection, "default_step", lambda name: usable if name == "flash_4" else default_step(name)
    ):
        assert chosen(4096, 4096) == chosen(1, 500) == "flash_4"


def test_a_score_mod_goes_to_flex_on_a_gpu_only():
    def alibi(score, b, h, i, j):
        return score + (j - i)

    assert chosen(300, 300, score_mod=alibi) == "flex"
    assert chosen(16384, 16384, score_mod=alibi, masked=True, is_causal=True) == "flex"
    assert explain(*torch.randn(3, 1, 2, 8, 16), score_mod=alibi).provider == "native_math"


def test_switching_off_one_of_torchs_kernels_removes_only_that_kernel():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        assert chosen(4096, 4096) == chosen(704, 704, masked=True) == "triton"
        assert chosen(4096, 4096, dim=192) == "native"
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert chosen(4096, 4096) == chosen(704, 704, dtype=torch.float32) == "triton"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = explained(704, 704, dim=520, masked=True)
        assert found.provider == "native_math" and "switch" in found.passed_over["native_efficient"]
    with sdpa_kernel(SDPBackend.MATH):
        assert chosen(4096, 4096) == chosen(704, 704, masked=True) == "native"


def test_explain_gives_the_row_and_everyone_passed_over():
    found = explained(704, 704, dim=520, masked=True, provider="fp8", attention_kwargs={"min_seq": 0})
    assert (found.provider, list(found.declined), list(found.passed_over)) == (
        "native_efficient",
        ["fp8"],
        ["triton"],
    )
    assert "has a mask other than is_causal" in found.rule
    lines = str(found).splitlines()
    assert [line.split()[0] for line in lines] == ["provider", "fp8", "auto", "triton", "native_efficient"]
    assert explained(704, 704, provider="triton").rule is None


class FirstProvider(torch.nn.Module):
    def forward(self, q):
        asked, _ = normalise((q, q, q, None, 0.0, False, None, False, None, None, None, False))
        return torch.full((), rules.first_fitting(rules.rows_for(9), asked).providers[0] == "triton")


def test_a_dynamic_graph_avoids_cudnn_at_every_length():
    short, long = (torch.empty(1, 8, n, 128, dtype=torch.bfloat16) for n in (300, 4096))
    for dynamic, expected in [(False, [False, True]), (True, [True, True])]:
        torch.compiler.reset()
        compiled = torch.compile(FirstProvider(), backend="eager", dynamic=dynamic, fullgraph=True)
        found = compiled(short)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
            assert [found, compiled(long)] == expected


def test_a_dynamic_batch_is_not_tied_to_the_work_that_bounds_the_host():
    torch.compiler.reset()
    compiled = torch.compile(FirstProvider(), backend="eager", fullgraph=True)
    for batch in (4, 64):
        query = torch.empty(batch, 12, 197, 64, dtype=torch.bfloat16)
        torch._dynamo.mark_dynamic(query, 0, min=2, max=64)
        assert not compiled(query)
