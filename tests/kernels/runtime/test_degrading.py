"""A call whose kernel fails moves to the next kernel or provider, with one warning that gives the cause."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attention_dispatch import attention_dispatch, attention_provider, explain, masks, record
from attention_dispatch.errors import FallbackWarning, UnsupportedCall
from attention_dispatch.kernels.ops import plain
from attention_dispatch.kernels.runtime.binary import Binary
from tests.kernels import offline
from tests.provider_checks import assert_close, call, check, expected, inputs, results

IDS = torch.arange(150) // 40
KEEP = IDS[:, None] == IDS


@contextmanager
def failing(*names):
    """These kernels, or else all, can't be compiled. Yields the driver, and the warnings."""
    compile_one = Binary.compile

    def compile_others(self, parsing):
        if not names or self.name in names:
            raise RuntimeError("Cannot find ptxas")
        return compile_one(self, parsing)

    with (
        offline.gpu(90) as driver,
        mock.patch.object(Binary, "compile", compile_others),
        mock.patch("attention_dispatch.backends.native_efficient.efficient", None),  # It needs a real GPU.
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield driver, caught
    said = [str(one.message) for one in caught if "kernel" in str(one.message)]
    assert len(said) == 1 and "Cannot find ptxas" in said[0], said


def make(grad=True, length=150):
    torch.manual_seed(0)
    return inputs(2, 2, length, length, 64, torch.float16, "cpu", grad=grad)


@pytest.mark.parametrize(
    "provider, category",
    [("auto", RuntimeWarning), ("triton", FallbackWarning), ("triton,native", RuntimeWarning)],
)
def test_the_next_provider_serves_the_call(provider, category):
    with failing() as (driver, caught), attention_provider(provider), record() as calls:
        for mask in (KEEP, masks.documents(IDS), KEEP):
            q, k, v = make()
            actual = results(attention_dispatch(q, k, v, mask), None, dict(q=q, k=k, v=v))
            assert_close("triton", actual, expected(q, k, v, keep=KEEP))
        found = explain(q, k, v, KEEP)
    assert "ptxas" in {**found.declined, **found.passed_over}["triton"]
    assert {each.provider for each in calls} == {found.provider} != {"triton"}
    assert caught[0].category is category and not driver.launches


def test_with_no_fallback_the_error_gives_the_cause():
    with failing(), attention_provider("triton", fallback="error"):
        with pytest.raises(UnsupportedCall, match="ptxas"):
            attention_dispatch(*make())
        attention_dispatch(*make(), KEEP, provider="auto")


@pytest.mark.slow
def test_a_backward_that_fails_moves_to_the_portable_kernels_before_the_forward_runs():
    with failing("attention_backward") as (driver, caught):
        out = call("triton", *make(length=700))
        assert len(caught) == 1
        out.sum().backward()
    assert [binary.name for binary in driver.binaries] == [
        "attention_forward",
        "grad_query_kernel",
        "grad_key_value_kernel",
    ]


@pytest.mark.slow
def test_with_no_backward_at_all_the_provider_declines_only_calls_that_need_one():
    with failing("_short_backward"), attention_provider("triton"), record() as calls:
        attention_dispatch(*make(), KEEP)
        attention_dispatch(*make(grad=False), KEEP)
    assert [each.provider for each in calls] == ["native_math", "triton"]


@pytest.mark.slow
def test_a_kernel_that_only_running_compiles():
    q, k, v = make(grad=False)
    with failing("_apply_rule"):
        out = attention_dispatch(q, k, v, masks.documents(IDS))
    assert_close("triton", {"out": out}, expected(q, k, v, keep=KEEP))


@pytest.mark.parametrize("form", ["none", "bool", "keys", "structured", "both", "bias", "one bias a row"])
@pytest.mark.parametrize("provider", ["triton", "fp8"])
def test_an_op_falls_back_on_plain_pytorch(provider, form):
    keys, bias, by_row = (
        torch.rand(2, 150) < 0.7,
        torch.randn(1, 2, 150, 150).half(),
        torch.randn(150, 1).half(),
    )
    blocks = torch.rand(3, 3) < 0.7
    sparse = masks.block_sparse(blocks, 64) | masks.documents(IDS)
    mask, meaning = {
        "none": (None, {}),
        "bool": (KEEP, {"keep": KEEP}),
        "keys": (keys[:, None, None].expand(2, 2, 150, 150), {"keep": keys[:, None, None]}),
        "structured": (sparse, {"keep": sparse.to_dense(150, 150)}),
        "both": (masks.documents(IDS) & masks.key_padding(keys), {"keep": KEEP & keys[:, None, None]}),
        "bias": (bias.requires_grad_(), {"bias": bias}),
        "one bias a row": (by_row, {"bias": by_row}),
    }[form]
    # A mode makes the call an op, as a trace does.
    with failing(), FlopCounterMode(display=False), mock.patch.object(plain, "_SCORES_AT_ONCE", 2**15):
        check(
            provider,
            *make(),
            mask,
            causal=True,
            lse=True,
            sinks=torch.randn(2, requires_grad=True),
            **meaning,
        )


@pytest.mark.slow
def test_a_compiled_call_falls_back():
    torch.compiler.reset()
    q, k, v = make()
    with failing():
        compiled = torch.compile(lambda *qkv: call("triton", *qkv, KEEP), backend="aot_eager", fullgraph=True)
        actual = results(compiled(q, k, v), None, dict(q=q, k=k, v=v))
    assert_close("triton", actual, expected(q, k, v, keep=KEEP))
