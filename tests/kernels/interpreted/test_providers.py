"""The plumbing between `attention_dispatch` and the kernels: autograd, ops, layouts and caches."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from attention_dispatch import masks
from attention_dispatch.kernels.layout import conform
from attention_dispatch.kernels.runtime import launch
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import resolve
from tests import reference
from tests.provider_checks import assert_close, call, check, expected, inputs, results, run

both_providers = pytest.mark.parametrize("provider", ["triton", "fp8"])


@pytest.fixture
def make(device):
    torch.manual_seed(0)
    torch.compiler.reset()

    def make(q_len=40, k_len=40, dim=64, batch=1, heads=2, **kwargs):
        return inputs(batch, heads, q_len, k_len, dim, torch.float16, device, **kwargs)

    return make


@pytest.fixture
def launched(device):
    """The names of the kernels launched so far."""
    from triton.runtime.interpreter import InterpretedFunction

    owner, method = (InterpretedFunction, "run") if device == "cpu" else (launch.Launch, "__call__")
    names, original = [], getattr(owner, method)

    def note(self, *args, **kwargs):
        names.append(self.fn.__name__ if device == "cpu" else self.binary.name)
        return original(self, *args, **kwargs)

    with mock.patch.object(owner, method, note):
        yield names


def forwards(launched):
    return sum("forward" in name for name in launched)


class Watching(TorchDispatchMode):
    """Makes calls go through our ops, and notes each op's arguments."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.arguments[func] = args
        return func(*args, **(kwargs or {}))


def documents(length, device):
    ids = torch.arange(length, device=device) // 17
    return masks.documents(ids) & masks.causal(), (ids[:, None] == ids).tril()


def with_everything(provider, q, k, v, mask, bias, sinks):
    return call(provider, q, k, v, mask & bias, sinks=sinks, return_lse=True)


def extras(length, device, heads=2):
    bias = torch.randn(1, heads, length, length, device=device).half()
    return bias.requires_grad_(), torch.randn(heads, device=device, requires_grad=True)


def check_everything(provider, function, qkv):
    (q, k, v), length = qkv, qkv[0].shape[2]
    (mask, keep), (bias, sinks) = documents(length, q.device), extras(length, q.device, q.shape[1])
    actual = results(*function(q, k, v, mask, bias, sinks), dict(q=q, k=k, v=v, bias=bias, sinks=sinks))
    assert_close(provider, actual, expected(q, k, v, lse=True, keep=keep, bias=bias, sinks=sinks))


@both_providers
def test_every_gradient_with_every_kind_of_mask_at_once(make, device, provider):
    (mask, keep), (bias, sinks) = documents(40, device), extras(40, device)
    keys = torch.arange(40, device=device) >= 3
    mask = mask & masks.key_padding(keys) & bias
    check(provider, *make(kv_heads=1), mask, keep=keep & keys, bias=bias, sinks=sinks, lse=True)


def test_head_sizes_are_padded(make):
    check("triton", *make(dim=61, value_dim=59))


def test_only_the_log_sum_exp_is_used(make):
    q, k, v = make()
    (grad,) = torch.autograd.grad(run("triton", q, k, v, return_lse=True)[1].sum(), q)
    (wanted,) = torch.autograd.grad((q.double() @ k.double().mT / 8).logsumexp(-1).sum(), q)
    torch.testing.assert_close(grad, wanted, atol=2e-3, rtol=2e-3)


def test_only_layouts_that_kernels_cannot_read_are_copied(make):
    x = make(batch=2)[0].detach()
    fused = x.new_zeros(2, 40, 3, 2, 64)[:, :, 1].transpose(1, 2)
    for readable in (x, fused, x[:, :1, 1:], x[:1].as_strided((1, 2, 40, 64), (3, 2560, 64, 1))):
        assert conform(readable) is readable
    for awkward in (x[..., ::2], x[:1].expand(2, -1, -1, -1), x[..., 1:9], x.view(2, 2, 128, 20)[..., :16]):
        copy = conform(awkward)
        assert copy.is_contiguous() and copy.data_ptr() != awkward.data_ptr() and torch.equal(copy, awkward)


def test_awkward_layouts_get_gradients(make):
    q, k, v = make(dim=128, batch=2)
    check("triton", q[..., ::2], k[..., 1:65], v[:1, ..., :64].expand(2, -1, -1, -1))


@pytest.mark.parametrize("through_op", [False, True])
def test_a_second_backward_in_8_bits_names_native_math(make, through_op):
    q, k, v = make()
    with Watching() if through_op else contextlib.nullcontext():
        out = run("fp8", q, k, v)
    (grad,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="native_math"):
        grad.square().sum().backward()


def test_dropout_follows_the_seed_and_backward_replays_it(make):
    q, k, _ = make(k_len=64)
    identity = torch.eye(64).to(q).expand(1, 2, 64, 64).clone().requires_grad_()
    outs = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outs.append(run("triton", q, k, identity, dropout_p=0.25))
    assert torch.equal(outs[0], outs[2]) and not torch.equal(outs[0], outs[1])
    assert abs((outs[0] == 0).float().mean() - 0.25) < 0.03
    grad_out = torch.randn_like(outs[0])
    (grad,) = torch.autograd.grad(outs[0], identity, grad_out)
    torch.testing.assert_close(grad.float(), outs[0].float().mT @ grad_out.float(), atol=2e-3, rtol=2e-3)


@both_providers
def test_a_structured_mask_is_analysed_once(make, device, launched, provider):
    (q, k, v), (mask, _) = make(), documents(40, device)
    run(provider, q, k, v, mask).sum().backward()
    assert {"_apply_rule", "_list"} <= set(launched)
    launched.clear()
    run(provider, q, k, v, mask).sum().backward()
    assert launched and not {"_apply_rule", "_analyse", "_list", "_find"} & set(launched)


def test_a_dense_mask_is_analysed_once_for_both_passes_and_never_stale(make, device, launched):
    qkv, keep = make(k_len=260), torch.rand(40, 260, device=device) < 0.7  # Short calls analyse nothing.
    for _ in range(2):
        launched.clear()
        check("triton", *qkv, keep, keep=keep)
        assert launched.count("_analyse") == 1
        keep.data.copy_(torch.rand(40, 260) < 0.5)


@both_providers
def test_one_compiled_graph_serves_every_length(make, device, launched, provider):
    # Sinks have one gradient a head, and the relative error of two numbers is erratic. A GPU can afford more.
    make = functools.partial(make, heads=2 if device == "cpu" else 32)
    function = functools.partial(with_everything, provider)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    check_everything(provider, compiled, make(40, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_everything(provider, compiled, make(136, 136))
    assert (launched.count("_analyse"), launched.count("_quantise")) == (2, 2 * (provider == "fp8"))


def test_a_block_mask_compiles(make, device):
    q, k, v = make()
    ids = torch.arange(40, device=device) // 17
    block_mask = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 40, 40, device)
    compiled = torch.compile(functools.partial(call, "triton"), fullgraph=True, backend="aot_eager")
    actual = results(compiled(q, k, v, block_mask), None, dict(q=q, k=k, v=v))
    assert_close("triton", actual, expected(q, k, v, keep=ids[:, None] == ids))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(make, device, strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, ids, keys):
            return call("triton", q, k, v, masks.documents(ids) & masks.key_padding(keys))

    def arguments(length):
        positions = torch.arange(length, device=device)
        return *make(length, length, grad=False), positions // 17, positions >= 3

    length = torch.export.Dim("length", min=2, max=2**20)
    shapes = [{2: length}] * 3 + [{0: length}] * 2
    program = torch.export.export(Model(), arguments(40), dynamic_shapes=shapes, strict=strict)
    assert "attention_dispatch.attention" in str(program.graph)
    *qkv, ids, keys = given = arguments(72)
    assert_close(
        "triton", {"out": program.module()(*given)}, expected(*qkv, keep=(ids[:, None] == ids) & keys)
    )


@pytest.mark.parametrize("saved", [None, False, True])
def test_checkpointing_recomputes_unless_the_op_is_saved(make, launched, saved):
    ops = [torch.ops.attention_dispatch.attention.default] if saved else []
    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, ops)
    context = checkpoint.noop_context_fn if saved is None else selective
    function = functools.partial(
        checkpoint.checkpoint, with_everything, "triton", use_reentrant=False, context_fn=context
    )
    check_everything("triton", function, make())
    assert forwards(launched) == (1 if saved else 2)


@both_providers
def test_opcheck(make, device, provider):
    q, k, v = (x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in make(24, 24))
    with Watching() as watched:
        out, lse = with_everything(provider, q, k, v, documents(24, device)[0], *extras(24, device))
    ops = torch.ops.attention_dispatch
    arguments = watched.arguments[ops.attention.default]
    torch.library.opcheck(ops.attention.default, arguments)
    # Slots of tiles that need none are never written, so two runs can't be compared bit for bit.
    uncompared = ("test_schema", "test_faketensor", "test_autograd_registration")
    torch.library.opcheck(
        ops.mask_tiles.default, watched.arguments[ops.mask_tiles.default], test_utils=uncompared
    )
    given = (out, lse, torch.randn_like(out), None, True, True, *arguments)
    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in given]
    torch.library.opcheck(ops.attention_backward.default, detached)


def test_blocks_of_keys_share_the_gradients_of_a_merged_result(make):
    q, k, v = make(k_len=80, dim=61)
    step = resolve("triton").steps[0]
    grad_out = torch.ones_like(q)
    out, lse = reference.attention(q, k, v)
    wanted = dict(zip(["dq", "dk", "dv"], torch.autograd.grad(out.sum(), (q, k, v)), strict=True))
    with torch.no_grad():
        blocks = [Request(q, k[:, :, s], v[:, :, s], 61**-0.5) for s in (slice(40), slice(40, None))]
        merged = out.to(q), lse.float(), grad_out, None
        shares = [step.adapter.plan_backward(block, step.options)(*block.qkv, *merged) for block in blocks]
    dq, dk, dv = zip(*shares, strict=True)
    actual = {"out": out.to(q), "dq": sum(dq), "dk": torch.cat(dk, 2), "dv": torch.cat(dv, 2)}
    assert_close("triton", actual, {"out": out, **wanted})
