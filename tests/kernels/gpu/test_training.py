"""An unchanged model keeps our kernels under PyTorch's machinery, and gets the results of float64."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from attention_dispatch import apply_provider, attention_dispatch, attention_provider, masks, record
from tests.probes import Layer, gradients, providers, qkv
from tests.reference import relative_error
from tests.scope.test_checkpointing import KINDS

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("installed")]
WIDTH = 128  # Two heads of 64.
OPTIONS = {"triton": {}, "fp8": {"min_seq": 0}}
# Whole layers in bfloat16, and for fp8 the bound on its gradients.
TOLERANCE = {"triton": 0.02, "fp8": 0.08}


@pytest.fixture(params=OPTIONS)
def provider(request):
    torch._dynamo.reset()
    return request.param


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(Layer(WIDTH), Layer(WIDTH)).to("cuda", torch.bfloat16)


def block(provider):
    return attention_provider(provider, fallback="error", **OPTIONS[provider])


def tokens(length=200, grad=True):
    generator = torch.Generator("cuda").manual_seed(length)
    shape = (2, length, WIDTH)
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def in_float64(model, x):
    """The output, and the gradients of its sum of squares, from SDPA on a twin."""
    twin = torch.nn.Sequential(Layer(WIDTH), Layer(WIDTH)).to("cuda", torch.float64)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(model.parameters()).detach().double(), twin.parameters()
    )
    with attention_provider("native"):
        out = twin(x.detach().double())
    out.square().sum().backward()
    return out, gradients(twin)


def check_step(model, provider, forward, length=200):
    x = tokens(length)
    expected, expected_gradients = in_float64(model, x)
    model.zero_grad()
    out = forward(x)
    out.float().square().sum().backward()
    assert relative_error(out, expected) < TOLERANCE[provider]
    assert relative_error(gradients(model), expected_gradients) < TOLERANCE[provider]


@contextmanager
def running_our_op():
    """`record` lists no compiled call, but the profiler sees its operators."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert any(event.key.startswith("attention_dispatch::") for event in profile.key_averages())


@pytest.mark.parametrize("place", ["outside", "inside", "module_in_a_checkpoint"])
def test_inductor_with_dynamic_lengths(model, provider, place):
    def forward(x):
        return KINDS["non_reentrant"](model, x) if place == "module_in_a_checkpoint" else model(x)

    if place == "module_in_a_checkpoint":
        apply_provider(model, provider, fallback="error", **OPTIONS[provider])
    compiled = torch.compile(
        block(provider)(forward) if place == "inside" else forward, fullgraph=True, dynamic=True
    )
    compiled = block(provider)(compiled) if place == "outside" else compiled
    check_step(model, provider, compiled, 200)
    with torch.compiler.set_stance("fail_on_recompile"), running_our_op():
        check_step(model, provider, compiled, 333)


def test_cuda_graphs_of_a_training_step(model, provider):
    compiled = block(provider)(torch.compile(model, fullgraph=True, mode="reduce-overhead"))
    torch._dynamo.utils.counters.clear()
    for _ in range(4):  # Warm-up, capture and replays.
        torch.compiler.cudagraph_mark_step_begin()
        check_step(model, provider, compiled)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(model, provider, strict):
    with block(provider):
        length = torch.export.Dim("length", min=2, max=100_000)
        program = torch.export.export(
            model, (tokens(grad=False),), dynamic_shapes=({1: length},), strict=strict
        )
    x = tokens(333, grad=False)
    with running_our_op():
        out = program.module()(x)
    assert relative_error(out, in_float64(model, x)[0]) < TOLERANCE[provider]


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_recompute_on_the_same_kernels(model, provider, kind):
    with record() as calls:
        check_step(model, provider, block(provider)(lambda x: KINDS[kind](model, x)))
    assert len(calls) > 4 and set(providers(calls)[2:]) == {provider}  # The twin's come first.


def test_autocast_and_inference_mode(model, provider):
    model.float()
    forward = block(provider)(torch.autocast("cuda", torch.bfloat16)(lambda x: model(x.float())))
    with record() as calls:
        check_step(model, provider, forward)
        with torch.inference_mode():
            out = forward(tokens(grad=False))
    assert providers(calls)[2:] == [provider] * 4
    assert relative_error(out, in_float64(model, tokens())[0]) < TOLERANCE[provider]


@pytest.mark.parametrize("training", [False, True])
def test_transformer(provider, training):
    torch.manual_seed(0)
    model = torch.nn.Transformer(WIDTH, 2, 1, 1, WIDTH, dropout=0.0, batch_first=True).cuda().train(training)
    x, padding = tokens(grad=False), torch.arange(200, device="cuda") >= torch.tensor([[200], [90]]).cuda()
    causal = torch.ones(200, 200, dtype=torch.bool, device="cuda").triu(1)
    given = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": causal}
    with attention_provider("native"):
        expected = copy.deepcopy(model).double()(x.double(), x.double(), **given)
    with block(provider), record() as calls, torch.inference_mode(not training):
        out = model.bfloat16()(x, x, **given)
    assert providers(calls) == [provider] * 3 and relative_error(out, expected) < TOLERANCE[provider]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_with_checkpoints(model, provider, wrapper, tmp_path):
    x = tokens()
    _, expected = in_float64(model, x)
    dist.init_process_group("nccl", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for index, layer in enumerate(model):
            model[index] = checkpoint_wrapper(layer)
        if wrapper == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            wrapped = [fully_shard(module) for module in (*model, model)][-1]
        with record() as calls:
            block(provider)(wrapped)(x).float().square().sum().backward()
        grads = [each.grad if wrapper == "ddp" else each.grad.to_local() for each in model.parameters()]
    finally:
        dist.destroy_process_group()
    assert providers(calls) == [provider] * 4
    assert relative_error(torch.cat([grad.flatten() for grad in grads]), expected) < TOLERANCE[provider]


def test_eight_threads_on_their_own_streams_keep_their_provider_and_results():
    def work(seed, calls_each=1250):
        provider, inputs = (
            list(OPTIONS)[seed % 2],
            qkv(1, 2, 200, 64, seed=seed, device="cuda", dtype=torch.bfloat16),
        )
        with torch.cuda.stream(torch.cuda.Stream()), block(provider), record() as calls:
            torch.cuda.synchronize()
            first = attention_dispatch(*inputs, is_causal=True)
            outs = [attention_dispatch(*inputs, is_causal=True) for _ in range(calls_each - 1)]
            return set(providers(calls)) == {provider} and bool((torch.stack(outs) == first).all())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_memory_is_flat_over_changing_lengths_and_masks(provider):
    q = qkv(1, 2, 1024, 64, device="cuda", dtype=torch.bfloat16)[0]

    def calls(start, stop):
        for step in range(start, stop):
            rows, keys = q[:, :, : 1 + step % 997], q[:, :, : 1 + step % 1021]
            keep = torch.rand(1, keys.shape[2], device="cuda") < 0.9
            attention_dispatch(
                rows, keys, keys, keep if step % 2 else masks.key_padding(keep) & masks.causal()
            )
        del rows, keys, keep
        gc.collect()
        return torch.cuda.memory_allocated(), len(gc.get_objects())

    with block(provider):
        (size, objects), (later_size, later_objects) = calls(0, 5000), calls(5000, 10000)
    assert later_size <= size + 2**20 and later_objects < objects + 5000  # Under one a call.
