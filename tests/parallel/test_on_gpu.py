"""Real NCCL and the real kernels, on 2 and 4 ranks. Where GPUs are fewer, ranks share them."""

import copy
import datetime
import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from attention_dispatch import InvalidArguments, attention_dispatch, attention_provider, parallel
from tests import reference
from tests.parallel import test_agreement as agreement
from tests.parallel import test_compile as compiling
from tests.parallel.cases import FLOAT32_ROUNDING, check, errors_of
from tests.parallel.models import assert_same_gradients
from tests.parallel.test_failures import attend
from tests.parallel.worlds import LOOPBACK, forget_calls, mesh, own_device, world

pytestmark = pytest.mark.gpu

CASES = [("contiguous", "plain"), ("zigzag", "causal"), ("contiguous", "key_mask"), ("zigzag", "documents")]
ROUNDING = torch.finfo(torch.bfloat16).eps
EIGHT_BITS = 0.08  # The bound on fp8's gradients in one process.
TIMEOUT_S = 5


@pytest.fixture(scope="module", params=[2, 4], ids=["two", "four"])
def size(request):
    """Its scope keeps each world's tests together."""
    return request.param


def run(size, function, **arguments):
    return world(size, "cuda").run(function, **arguments)


def strategies(size):
    """On four ranks, `auto` makes a hybrid of six heads."""
    return ["ring", "ulysses"] + ["hybrid", "auto"] * (size == 4)


def test_repeated_calls(size):
    for strategy in strategies(size):
        run(
            size,
            agreement.test_a_repeated_call_queues_all_its_work_before_it_hears_from_the_others,
            strategy=strategy,
        )


def test_calls_that_only_seem_repeated(size):
    for strategy in strategies(size)[-2:]:
        run(
            size,
            agreement.test_ranks_that_each_repeat_another_earlier_call_of_the_same_size_all_raise,
            strategy=strategy,
        )
    run(size, agreement.test_a_length_may_change_on_one_rank_alone, strategy=strategies(size)[-1])


def test_the_backward_of_different_calls(size):
    for strategy in strategies(size)[-2:]:
        run(size, agreement.test_ranks_in_the_backward_of_different_calls_all_raise, strategy=strategy)


def test_empty_slices(size):
    call = {"length": 24, "lengths": [0, 24] if size == 2 else [0, 19, 0, 5], "provider": "native_math"}
    for strategy in strategies(size)[::3]:
        run(size, check, strategy=strategy, mask="causal", heads=2, device="cuda", **call)


def disagree():
    for difference, message in [
        ({"shape": (3, 4, 8, 16)}, "batch size"),
        ({"k_shape": (2, 4, 8, 8)}, "head size"),
    ]:
        with parallel.context_parallel(mesh()), attention_provider("native_math"):
            attend()
            pytest.raises(InvalidArguments, attend, **(difference if dist.get_rank() == 1 else {})).match(
                message
            )


def test_a_disagreeing_rank(size):
    run(size, disagree)


def run_ahead(masked):
    """Whether a repeated call returns while the GPU is still busy with what came before it."""
    busy = torch.cuda.Event()
    mask = torch.arange(8 * dist.get_world_size(), device="cuda")[None] > 2 if masked else None
    forget_calls()
    with parallel.context_parallel(mesh()), attention_provider("native_math"):
        for _ in range(8):
            attend(attn_mask=mask)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        busy.record()
        attend(attn_mask=mask)
    return not busy.query()


@pytest.mark.parametrize("masked", [False, True])
def test_a_call_does_not_wait_for_the_models_queued_work(size, masked):
    assert all(run(size, run_ahead, masked=masked))


class Layer(torch.nn.Linear):
    def forward(self, x, reentrant):
        def attend(x):
            qkv = super(Layer, self).forward(x).unflatten(2, (3, 6, 8)).permute(2, 0, 3, 1, 4)
            if x.dtype == torch.float64:
                out, _ = reference.attention(*qkv, causal=True)
            else:
                out = attention_dispatch(*qkv, is_causal=True, provider="native_math")
            return x + out.transpose(1, 2).flatten(2)

        return checkpoint(attend, x, use_reentrant=reentrant)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = (
            torch.nn.Linear(48, 48),
            torch.nn.ModuleList(Layer(48, 144) for _ in range(2)),
        )

    def forward(self, x):
        return self.layers[1](self.layers[0](self.first(x), True), False)


def train(strategy, sharded_over):
    grid = mesh(2, 2, names=("dp", "cp")) if sharded_over == "dp" else None
    context = mesh() if grid is None else grid["cp"]
    model, batch = Model().to(own_device()), torch.randn(2, 37, 48).to(own_device())
    twin = copy.deepcopy(model).double()
    twin(batch.double()).square().mean().backward()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh() if grid is None else grid["dp"])
    plan = {"": [{0: parallel.CPInput(1)}, parallel.CPOutput(1)]}
    parallel.apply_context_parallel(model, context, plan, strategy=strategy, layout="zigzag")
    for _ in range(2):
        model.zero_grad()
        model(
            batch if grid is None else batch.chunk(2)[grid["dp"].get_local_rank()]
        ).square().mean().backward()
        if grid is not None:
            parallel.average_gradients(model, context)
        assert_same_gradients(model, twin)


def test_fsdp2_with_both_kinds_of_checkpoint(size):
    for strategy in ("ring", "auto"):
        run(size, train, strategy=strategy, sharded_over="all")
    if size == 4:
        run(size, train, strategy="ulysses", sharded_over="dp")


def average_strided_gradients():
    rank, size = dist.get_rank(), dist.get_world_size()
    values = torch.arange(24.0, device=own_device()).view(4, 6)
    module = torch.nn.ParameterList(torch.zeros_like(values) for _ in range(3))
    grads = [values.T.contiguous().T, values.repeat_interleave(2, 1)[:, ::2], values.clone()]
    for place, parameter in enumerate(
        module
    ):  # Transposed, with gaps and dense: in another order on each rank.
        parameter.grad = grads[(place + rank) % 3].mul_(rank + 1)
    parallel.average_gradients(module, mesh())
    assert all(parameter.grad.equal(values * (size + 1) / 2) for parameter in module)


def test_average_gradients_with_any_strides(size):
    run(size, average_strided_gradients)


def test_compiled(size):
    layer = compiling.test_a_layer_that_enters_the_block_at_lengths_that_change_on_one_rank
    run(size, layer, strategy="ulysses", backend="aot_eager")


def over_gloo():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK):
        group = dist.new_group(backend="gloo")
    qkv = torch.randn(3, 1, 4, 20, 8).to(own_device())
    with parallel.context_parallel(DeviceMesh.from_group(group, "cpu")) as cp:
        out = cp.gather(agreement.on_slices(cp, qkv), 2)
    assert reference.relative_error(out, reference.attention(*qkv)[0]) < FLOAT32_ROUNDING


def test_gloo_also_carries_a_gpus_tensors(size):
    run(size, over_gloo)


def after_a_training_step(attend):
    def again(*slices):
        for _ in range(2):  # The second finds the agreement, and keeps its kernels.
            result = attend(*slices)
            torch.autograd.grad((result[0] if isinstance(result, tuple) else result).sum(), slices)
        return attend(*slices)

    return again


def errors_and_providers(**call):
    """Of a first call, and of one that finds all that can be kept. Nothing is while calls are recorded."""
    first, ran = errors_of(**call)
    torch.manual_seed(0)
    later, _ = errors_of(**call, recorded=False, wrap=after_a_training_step)
    return [*first.items(), *later.items()], ran


@pytest.mark.parametrize(
    "provider, cases, tolerance",
    [
        pytest.param("triton", CASES[:2], ROUNDING, id="triton_bands"),
        pytest.param("native_flash", CASES[:2], ROUNDING, id="native_flash"),
        pytest.param("native_cudnn", CASES[:2], ROUNDING, id="native_cudnn"),
        pytest.param("triton", CASES[2:], ROUNDING, id="triton_masks"),
        pytest.param("fp8", CASES[:2], EIGHT_BITS, marks=pytest.mark.hopper, id="fp8_bands"),
        pytest.param("fp8", CASES[2:], EIGHT_BITS, marks=pytest.mark.hopper, id="fp8_masks"),
    ],
)
def test_outputs_and_gradients(size, provider, cases, tolerance):
    call = {"length": 1501, "heads": 6, "kv_heads": 2, "dims": (128, 128), "dtype": torch.bfloat16}
    call |= {"provider": provider, "options": {"min_seq": 0} if provider == "fp8" else None, "device": "cuda"}
    for strategy in strategies(size):
        for layout, mask in cases:
            case = {"strategy": strategy, "layout": layout, "mask": mask, "lse": mask == "key_mask"}
            for errors, ran in run(size, errors_and_providers, **case, **call):
                assert set(ran) == {provider}, (case, ran)
                assert all(error < tolerance for _, error in errors), (case, errors)
            print(provider, size, strategy, mask, f"{max(error for _, error in errors):.1e}")


def lose_a_rank(timeout_s):
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout_s))
    call = partial(attend, provider="native_math")
    dist.barrier()
    with parallel.context_parallel(DeviceMesh.from_group(group, own_device())):
        for _ in range(3):
            call().cpu()
        if dist.get_rank() == 1:
            time.sleep(1)  # Until its last bytes have left.
            os._exit(1)
        return str(pytest.raises(dist.DistError, call).value)


def test_a_lost_rank_ends_the_others(size):
    """By our error, unless torch's watchdog is the first to notice and aborts the process."""
    ranks = world(size, "cuda")
    try:
        ranks.start(lose_a_rank, timeout_s=TIMEOUT_S)
        ranks.processes[1].join(10 * TIMEOUT_S)
        assert ranks.processes[1].exitcode == 1, "rank 1 did not get as far as ending"
        for rank in set(range(size)) - {1}:
            assert ranks.pipes[rank].poll(3 * TIMEOUT_S), "a survivor hangs"
            try:
                failure, message = ranks.pipes[rank].recv()
            except EOFError:
                ranks.processes[rank].join(TIMEOUT_S)
                assert ranks.processes[rank].exitcode == -signal.SIGABRT
                message = "aborted"
            else:
                assert failure is None, failure
            print("rank", rank, message)
    finally:
        ranks.close()
