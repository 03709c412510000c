"""`install` routes SDPA, and the rest of torch works as before."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import CheckpointFunction

from attention_dispatch import (
    FallbackWarning,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    install,
    record,
    uninstall,
)
from tests import reference
from tests.probes import providers, qkv, run_python, stack
from tests.reference import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("probes")]
X = torch.randn(2, 5, 16)


def test_install_and_uninstall_are_safe_to_repeat():
    for _ in range(2):
        install(), install()
        assert F.scaled_dot_product_attention is attention_dispatch
        uninstall(), uninstall()
        assert F.scaled_dot_product_attention is sdpa and torch.backends.mha.get_fastpath_enabled()


def test_uninstall_gives_torch_back_as_it_was():
    run_python(
        """
        import sys, torch, torch._dynamo, torch.nn.attention.bias as bias, torch.utils.checkpoint as ckpt
        import attention_dispatch as ad

        def snapshot():
            owners = (torch.nn.functional, torch.backends.mha, bias.CausalBias, ckpt)
            owners += (ckpt.CheckpointFunction, ckpt._CheckpointFrame)
            tables = torch.jit._builtins._get_builtin_table(), dict(enumerate(sys.meta_path))
            tables += (torch._dynamo.trace_rules.torch_non_c_binding_in_graph_functions,)
            return [dict(table) for table in (*map(vars, owners), *tables)]

        before = snapshot()
        for _ in range(2):
            ad.install()
            with ad.attention_provider("native_math"):
                assert snapshot() != before
            ad.uninstall()
            assert snapshot() == before
        """
    )


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (F, "scaled_dot_product_attention"),
        (torch.backends.mha, "get_fastpath_enabled"),
        (CausalBias, "__torch_function__"),
        (CheckpointFunction, "forward"),
    ],
)
@pytest.mark.parametrize("order", ["before", "after", "between two installs"])
def test_uninstall_keeps_another_librarys_patch(owner, name, order):
    uninstall()
    original, theirs = vars(owner)[name], classmethod(lambda *args: None)
    try:
        if order != "before":
            install()
        setattr(owner, name, theirs)
        if order != "after":
            install()
        uninstall()
        assert vars(owner)[name] is theirs
    finally:
        setattr(owner, name, original)


def test_assigning_by_hand_works(monkeypatch):
    expected = stack(2)(X)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention_dispatch)
    with attention_provider("times_2"):
        torch.testing.assert_close(stack(1)(X), expected)


def test_causal_bias_through_an_earlier_reference(installed):
    q, k, v = qkv()
    expected, _ = reference.attention(q[:, :, :2], k, v, keep=torch.ones(2, 5).bool().tril(3))
    for function in (sdpa, F.scaled_dot_product_attention):
        assert relative_error(function(q[:, :, :2], k, v, causal_lower_right(2, 5)), expected) < 1e-5


def test_a_fresh_process_imports_little_and_patches_what_comes_later():
    run_python(
        """
        import sys, torch, torch.nn.functional as F
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        from torch.utils.checkpoint import CheckpointFunction
        forward = CheckpointFunction.forward
        sys.modules["triton"] = None
        import attention_dispatch as ad
        assert F.scaled_dot_product_attention is sdpa and CheckpointFunction.forward is forward
        ad.install()
        slow = {"pydantic", "torch._dynamo", "matplotlib", "transformers", "diffusers", "sympy"}
        assert not slow & set(sys.modules), slow & set(sys.modules)

        q, k = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 5, 8)
        with ad.attention_provider("triton,fp8", fallback="quiet"):
            expected = F.scaled_dot_product_attention(q, k, k, torch.ones(2, 5).bool().tril(3))
        del sys.modules["triton"]
        from torch.nn.attention.bias import CausalBias, causal_lower_right
        torch.testing.assert_close(sdpa(q, k, k, causal_lower_right(2, 5)), expected)
        ad.uninstall()
        assert CausalBias.__torch_function__.__module__ == "torch.nn.attention.bias"
        """
    )


def test_double_backward_under_the_math_kernel(installed):
    with sdpa_kernel(SDPBackend.MATH):
        inputs = qkv(1, 1, 3, 2, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradgradcheck(F.scaled_dot_product_attention, inputs)


@pytest.mark.parametrize("training", [False, True])
def test_transformer_dispatches_every_layer(training):
    torch.manual_seed(0)
    model = torch.nn.Transformer(16, 2, 1, 1, 16, dropout=0.0, batch_first=True).train(training)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    causal = model.generate_square_subsequent_mask(5)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": causal}
    expected = model(X, X, **masks)
    install()
    try:
        with torch.inference_mode(not training), attention_provider("native_math"), record() as calls:
            out = model(X, X, **masks)
    finally:
        uninstall()
    assert providers(calls) == ["native_math"] * 3
    assert relative_error(out, expected) < 1e-5


def test_multihead_attention_dispatches_in_inference(installed):
    layer = torch.nn.MultiheadAttention(16, 2, bias=True, batch_first=True).eval()
    with torch.no_grad():
        expected, _ = layer(X, X, X)
        with attention_provider("times_2"):
            torch.testing.assert_close(layer(X, X, X, need_weights=False)[0], 2 * expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_torchscript_and_fx_keep_sdpa(installed):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    expected = sdpa(*qkv(), is_causal=True)
    scripted = torch.jit.script(attend)
    torch.jit.save(scripted, io.BytesIO())
    assert torch.equal(scripted(*qkv()), expected)
    assert torch.equal(torch.fx.symbolic_trace(attend)(*qkv()), expected)


def jagged():
    torch.manual_seed(0)
    return torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=torch.jagged).transpose(
        1, 2
    )


@pytest.mark.filterwarnings("ignore:.*prototype stage")
def test_nested_tensors_reach_sdpa():
    x = jagged()
    with record() as calls:
        out = attention_dispatch(x, x, x)
        with pytest.warns(FallbackWarning, match="only SDPA"):
            attention_dispatch(x, x, x, provider="times_2")
    assert torch.equal(out.values(), sdpa(x, x, x).values())
    assert providers(calls) == ["native"] * 2 and calls[0].query_shape == (2, 2, None, 8)
    with pytest.raises(UnsupportedCall, match="softcap"):
        attention_dispatch(x, x, x, softcap=3.0)


@pytest.mark.parametrize("provider", ["auto", "native_math", "native_flash", "triton", "fp8"])
def test_meta_tensors(provider):
    with attention_provider(provider, fallback="quiet", checks=True):
        out = attention_dispatch(*qkv(device="meta"), is_causal=True)
    assert out.is_meta and out.shape == (2, 2, 5, 8)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("provider, runs", [("auto", "native"), ("times_2", "native"), ("native_math",) * 2])
def test_vmap_and_func_grad(provider, runs):
    def loss(attend):
        return lambda q, k, v: attend(q, k, v).square().sum()

    inputs = qkv(3, 1, 2, 5, 8)
    with attention_provider(provider, fallback="quiet"), record() as calls:
        found = torch.vmap(torch.func.grad(loss(attention_dispatch)))(*inputs)
    expected = torch.func.grad(loss(lambda *x: reference.attention(*x)[0]))(*inputs)
    assert providers(calls) == [runs] and relative_error(found, expected) < 1e-5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_goes_to_plain_torch():
    q, k, v = qkv()
    with forward_ad.dual_level(), record() as calls:
        dual = forward_ad.make_dual(q, v)
        out, _ = attention_dispatch(dual, k, v, return_lse=True)
        found, expected = (
            forward_ad.unpack_dual(x).tangent for x in (out, reference.attention(dual, k, v)[0])
        )
    assert providers(calls) == ["native_math"] and relative_error(found, expected) < 1e-5
