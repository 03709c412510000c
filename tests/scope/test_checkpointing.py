"""A recompute runs on the provider of the forward pass, after its block has ended."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

from attention_dispatch import (
    apply_provider,
    attention_dispatch,
    attention_provider,
    bind,
    record,
    set_default_provider,
    tune,
    uninstall,
)
from attention_dispatch.scope import recording
from tests.probes import gradients, providers, stack, use_planted_times
from tests.reference import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("probes", "installed")]
SAVE_PRODUCTS = partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
)

KINDS = {
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "non_reentrant": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "selective": lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=SAVE_PRODUCTS),
    "sequential": lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=False),
    "wrapper": lambda model, x: checkpoint_wrapper(model)(x),
    "nested": lambda model, x: checkpoint(
        partial(checkpoint, model, use_reentrant=False), x, use_reentrant=True
    ),
}


def inputs(device="cpu"):
    return torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(1)).to(device).requires_grad_()


def expected_gradients(*factors):
    twin = stack(*factors)
    with attention_provider("native"):
        twin(inputs()).sum().backward()
    return gradients(twin)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backward", ["after", "in_another_block", "on_another_thread"])
def test_block(kind, backward):
    model = stack(1, 1)
    with record() as calls:
        with attention_provider("times_2", gain=1.5):
            loss = KINDS[kind](model, inputs()).sum()
        if backward == "on_another_thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loss.backward).result()
        else:
            (loss.backward if backward == "after" else attention_provider("times_5")(loss.backward))()
    assert len(calls) > 2 and set(providers(calls)) == {"times_2"}
    assert relative_error(gradients(model), expected_gradients(3, 3)) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_default_that_changes_before_the_backward_pass(kind):
    model = stack(1, 1)
    set_default_provider("times_2")
    loss = KINDS[kind](model, inputs()).sum()
    set_default_provider("times_5")
    loss.backward()
    assert relative_error(gradients(model), expected_gradients(2, 2)) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_module_inside_the_checkpoint(kind):
    model = stack(1, 1)
    apply_provider(model[0], "times_3")
    with attention_provider("times_2"):
        loss = KINDS[kind](model, inputs()).sum()
    loss.backward()
    assert relative_error(gradients(model), expected_gradients(3, 2)) < 1e-5


@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant", "selective"])
@pytest.mark.parametrize("compiled", ["outside", "inside"])
def test_compiled(kind, compiled):
    torch._dynamo.reset()
    compile_ = partial(torch.compile, fullgraph=True, backend="aot_eager")
    model = stack(1, 1)
    apply_provider(model[0], "times_3")
    step = (
        partial(compile_(KINDS[kind]), model)
        if compiled == "outside"
        else partial(KINDS[kind], compile_(model))
    )
    for factor in (2, 4):
        model.zero_grad()
        with attention_provider(f"times_{factor}"):
            loss = step(inputs()).sum()
        loss.backward()
        assert relative_error(gradients(model), expected_gradients(3, factor)) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_round_the_backward_sees_recomputes_on_another_thread(kind):
    with attention_provider("times_2"):
        loss = KINDS[kind](stack(1, 1), inputs()).sum()
    with record() as calls:
        backward = threading.Thread(target=loss.backward)
        backward.start()
        backward.join()
    assert set(providers(calls)) == {"times_2"}


def switches():
    cuda = torch.backends.cuda
    return (
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *(torch._C._get_sdp_priority_order(), torch.get_deterministic_debug_mode()),
    )


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


SETTINGS = {
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
    "flash": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "priority": lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True),
    "half math": lambda: setting(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False),
    "deterministic": lambda: setting(torch.set_deterministic_debug_mode, "warn", "default"),
}


def noting(note):
    model = stack(1, 1)
    model[0].register_forward_pre_hook(lambda *_: note())
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("changed", ["forward", "backward"])
def test_a_recompute_sees_the_switches_of_its_forward(kind, name, changed):
    expected, seen = expected_gradients(1, 1), []
    model = noting(lambda: seen.append(switches()))
    with SETTINGS[name]() if changed == "forward" else nullcontext():
        loss, in_forward = KINDS[kind](model, inputs()).sum(), switches()
    with SETTINGS[name]() if changed == "backward" else nullcontext():
        in_backward = switches()
        loss.backward()
        assert switches() == in_backward != in_forward
    assert len(seen) > 1 and all(one == in_forward for one in seen)
    assert relative_error(gradients(model), expected) < 1e-5


@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
def test_the_order_that_torch_sets_in_its_first_call_stands(kind):
    """On sm_90 the first SDPA call of a process moves cuDNN to the front, and then runs it."""
    usual, seen = torch._C._get_sdp_priority_order(), []

    def note():
        if not seen:
            torch._C._set_sdp_priority_order(usual[::-1])
        seen.append(torch._C._get_sdp_priority_order())

    with setting(torch._C._set_sdp_priority_order, usual, usual):
        KINDS[kind](noting(note), inputs()).sum().backward()
    assert seen == [usual[::-1]] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_tuning_that_comes_before_the_backward_pass(kind, tmp_path, monkeypatch):
    use_planted_times(monkeypatch.setattr, {"native_math": 0.1})
    model = stack(1, 1)
    loss = KINDS[kind](model, inputs()).sum()
    with tune(tmp_path / "tuning.json", providers="native_math"):
        model(inputs())
    with record() as calls:
        loss.backward()
    assert set(providers(calls)) == {"native"}
    with record() as calls:
        model(inputs())
    assert set(providers(calls)) == {"native_math"}


def test_a_recompute_that_ends_leaves_another_threads_its_switches():
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    seen = []

    def first():
        first_is_in.set()
        second_is_in.wait(0.5)  # In vain, if the second has to wait for its turn.

    def second():
        second_is_in.set()
        assert first_is_out.wait(60)
        seen.append(switches())

    def loss_of(in_recompute):
        turns = iter([lambda: None, in_recompute])
        return KINDS["reentrant"](noting(lambda: next(turns)()), inputs()).sum()

    usual = switches()
    with sdpa_kernel(SDPBackend.MATH):
        wanted, losses = switches(), [loss_of(first), loss_of(second)]
    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(losses[0].backward)
        assert first_is_in.wait(60)
        two = pool.submit(losses[1].backward)
        one.result()
        first_is_out.set()
        two.result()
    assert seen == [wanted] and switches() == usual


def test_bind_brings_switches_into_a_backward_pass_only():
    seen = []
    bound = bind(lambda *_: seen.append(switches()))
    with sdpa_kernel(SDPBackend.MATH):
        wanted = switches()
        bound()
    x = inputs()
    x.register_hook(bound)
    x.sum().backward()
    bound()
    assert seen == [wanted, wanted, switches()] and wanted != switches()


@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
@pytest.mark.parametrize("when", ["before the block", "in the block", "on another thread", "by default"])
def test_uninstall_leaves_direct_calls_their_provider(kind, when):
    def attend(x):
        return attention_dispatch(x, x, x).square()

    if when == "by default":
        set_default_provider("times_2")
    if when in ("before the block", "by default"):
        uninstall()
    with nullcontext() if when == "by default" else attention_provider("times_2"):
        if when == "in the block":
            uninstall()
        elif when == "on another thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(uninstall).result()
        loss = KINDS[kind](attend, inputs()).sum()
    set_default_provider("auto")
    uninstall()
    with record() as calls:
        loss.backward()
    assert providers(calls) == ["times_2"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["reentrant", "non_reentrant"])
def test_a_recompute_after_sdpa_kernel_drops_the_same_weights(kind):
    keep = torch.arange(64, device="cuda").view(1, 1, 1, -1) < 50

    def gradient(run):
        torch.manual_seed(0)
        x = torch.randn(1, 2, 64, 64, device="cuda", requires_grad=True)
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = run(lambda x: attention_dispatch(x, x, x, keep, 0.1), x)
        out.square().sum().backward()
        return x.grad

    assert relative_error(gradient(KINDS[kind]), gradient(lambda attend, x: attend(x))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_autograd_thread_of_a_gpu(kind):
    model, seen = stack(1, 1).cuda(), []
    with attention_provider("times_2"):
        loss = KINDS[kind](model, inputs("cuda")).sum()
    with record() as calls, recording.observing(lambda *_: seen.append(threading.current_thread())):
        loss.backward()
    assert set(providers(calls)) == {"times_2"} and threading.current_thread() not in seen
    assert relative_error(gradients(model).cpu(), expected_gradients(2, 2)) < 1e-5
