"""A recompute runs on the provider of the forward pass, after its block has ended."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

from attention_dispatch import apply_provider, attention_provider, record, recording, set_default_provider
from tests.probes import gradients, providers, stack
from tests.reference import relative_error

pytestmark = pytest.mark.usefixtures("probes", "installed")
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
