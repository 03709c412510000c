"""`auto` on calls that torch's CUDA kernels get wrong. It reads no values, so fake tensors will do."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import attention_dispatch, explain, request
from attention_dispatch.auto import rules
from attention_dispatch.backends.lowering import faults
from attention_dispatch.compat.tracing import starts_aligned
from attention_dispatch.dispatch import plan, selection
from attention_dispatch.dispatch.normalise import normalise
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.chains import resolve

pytest.importorskip("triton")
BF16 = torch.bfloat16


@pytest.fixture
def hopper():
    with (
        mock.patch.dict(request._generations, {0: 90}),
        mock.patch.object(faults, "_TORCH", (2, 11)),
        FakeTensorMode(),
    ):
        yield


def strided(shape, strides=None, offset=0, dtype=BF16, grad=False):
    strides = strides or torch.empty(shape, device="meta").stride()
    storage = torch.empty(2**40, dtype=dtype, device="cuda:0")
    return torch.ops.aten.as_strided(storage, shape, strides, offset).requires_grad_(grad)


def request_of(q, k, mask=None, dropout_p=0.0, causal=False):
    return normalise((q, k, k, mask, dropout_p, causal, None, True, None, None, None, False))[0]


def choice(*args, **kwargs):
    return selection.select(request_of(*args, **kwargs), resolve("auto")).step.name


def test_an_ordinary_call_stays_on_sdpa(hopper):
    q = strided((2, 4, 128, 64), dtype=torch.float32)
    assert choice(q, q) == choice(q, q, causal=True) == "native"


@pytest.mark.parametrize("q_len, dim", [(128, 64), (1, 64), (1, 256)])
def test_no_backward_is_left_to_sdpas_cudnn(hopper, q_len, dim):
    q, k = strided((1, 4, q_len, dim)), strided((1, 4, 128, dim), grad=True)
    assert choice(q, k) in ("triton", "native_flash", "native_cudnn")


def test_nor_is_one_under_torch_func(hopper):
    q = strided((1, 4, 100, 64), grad=True)
    with mock.patch.object(request, "in_torch_func", return_value=True):
        assert choice(q, q) == "native_flash"


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_keys_expanded_over_the_heads_under_a_causal_mask(hopper, dtype):
    request._generations[0] = 80
    q, k = strided((1, 4, 65, 64), dtype=dtype), strided((1, 4, 100, 64), (6400, 0, 64, 1), dtype=dtype)
    assert (choice(q, k, causal=True), choice(q, k)) == ("triton", "native")


def test_32_bit_offsets_until_the_release_that_widened_them(hopper):
    q, mask = strided((1, 1, 66048, 520)), strided((1, 1, 66048, 66048), dtype=torch.bool)
    assert choice(q, q, mask) == choice(q, q, dropout_p=0.1) == "native_math"
    faults._TORCH = 2, 14
    assert (choice(q, q, mask), choice(q, q, dropout_p=0.1)) == ("native_efficient", "native")


@pytest.mark.parametrize("strides, offset", [((32772, 8192, 64, 1), 0), ((32800, 8196, 64, 1), 0), (None, 1)])
def test_rows_that_start_off_16_bytes(hopper, strides, offset):
    request._generations[0] = 80
    q = strided((2, 4, 128, 64), strides, offset)
    assert choice(q, q) == "triton"
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        assert choice(q, q) == "triton"
    with sdpa_kernel(SDPBackend.MATH):
        assert choice(q, q) == "native"


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_trace_sees_where_a_view_starts(dynamic):
    def alignments(x):
        return x.new_tensor([starts_aligned(x[:, 1:65], 8), starts_aligned(x[1:], 8)])

    torch.compiler.reset()
    compiled = torch.compile(alignments, backend="eager", fullgraph=True, dynamic=dynamic)
    assert [compiled(torch.zeros(3, width)).tolist() for width in (72, 74)] == [[0, 1], [0, 0]]


def test_a_start_that_depends_on_values_counts_as_unaligned():
    def aligned(x, lengths):
        return x + starts_aligned(x.split(lengths.tolist())[1], 8)

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(aligned, backend="eager", fullgraph=True)
        assert not compiled(torch.zeros(9, 3), torch.tensor([4, 5])).any()


def test_auto_may_leave_sdpa_on_lengths_that_depend_on_values():
    def attend(x, lengths):
        part = x.split(lengths.tolist(), 2)[1]
        torch._check(part.shape[2] > 1)
        return attention_dispatch(part, part, part)

    x, lengths = torch.randn(1, 2, 9, 8), torch.tensor([4, 5])
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True),
        mock.patch.object(plan, "_row_without_request", lambda *arguments: None),
        mock.patch.object(rules, "NOT_NVIDIA", (rules.ELSEWHERE._replace(providers=("native_flash",)),)),
    ):
        found = torch.compile(attend, backend="eager", fullgraph=True)(x, lengths)
    torch.testing.assert_close(found, attend(x, lengths))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_a_trace_of_one_token_stays_causal_with_a_scale_from_the_shape():
    def attend(x):
        return attention_dispatch(x, x, x, is_causal=True, scale=x.shape[-1] ** -0.5)

    x = torch.randn(1, 2, 5, 8)
    torch.testing.assert_close(torch.jit.trace(attend, x[:, :, :1])(x), attend(x))


@pytest.mark.parametrize("provider", ["auto", "native_math"])
@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_a_parameter_that_would_get_no_gradient_is_refused(provider, name):
    q = torch.randn(1, 1, 4, 8)
    with pytest.raises(InvalidArguments, match=f"{name} is a tensor that needs a gradient"):
        attention_dispatch(q, q, q, provider=provider, **{name: torch.nn.Parameter(torch.tensor(0.5))})


def test_auto_may_leave_sdpa_under_vmap():
    q = torch.randn(3, 2, 4, 9, 8)
    found = torch.vmap(lambda q: attention_dispatch(q, q, q, scale=-1.0))(q)
    torch.testing.assert_close(found, (-q @ q.mT).softmax(-1) @ q)


def test_auto_keeps_sdpas_layout_where_it_leaves_sdpa():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    assert explain(q, q, q, scale=-1.0).provider == "native_math"
    strides = torch.nn.functional.scaled_dot_product_attention(q, q, q).stride()
    compiled = torch.compile(
        lambda q: attention_dispatch(q, q, q, scale=-1.0), backend="eager", fullgraph=True
    )
    assert attention_dispatch(q, q, q, scale=-1.0).stride() == compiled(q).stride() == strides
