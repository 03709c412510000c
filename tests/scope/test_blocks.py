"""A choice belongs to its block, thread, task or module."""

import asyncio
import copy
import gc
import inspect
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attention_dispatch import (
    InvalidArguments,
    UnknownProvider,
    apply_provider,
    attention_dispatch,
    attention_provider,
    bind,
    explain,
    masks,
    record,
    set_default_provider,
)
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.state import state
from tests.probes import providers, qkv, stack

pytestmark = pytest.mark.usefixtures("probes")
QKV = qkv()
X = torch.randn(2, 5, 16)
ONE = torch.ones(1, 1, 1, 1)


def chosen():
    return explain(*QKV).provider


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def ran(model):
    with record() as calls:
        model(X)
    return providers(calls)


def test_blocks_nest_and_restore_on_error():
    outer = attention_provider("times_2", fallback="error", checks=True, min_seq=1)
    with outer:
        with (
            pytest.raises(KeyboardInterrupt),
            attention_provider("times_3"),
            outer,
            attention_provider("times_4"),
        ):
            assert (chosen(), current().fallback, current().checks) == ("times_4", "error", True)
            assert current().chain.options == ()
            raise KeyboardInterrupt
        assert chosen() == "times_2"
    assert (chosen(), current().fallback) == ("native", "warn")


def test_decorates_functions_coroutines_and_generators():
    @attention_provider("times_2")
    def plain(argument):
        return chosen()

    @attention_provider("times_3")
    async def coroutine():
        await asyncio.sleep(0)
        return chosen()

    @attention_provider("times_4")
    def generator():
        received = yield chosen()
        with attention_provider("times_5"):
            yield received, chosen()
            yield chosen()

    assert (plain(0), list(inspect.signature(plain).parameters)) == ("times_2", ["argument"])
    assert asyncio.run(coroutine()) == "times_3"
    steps = generator()
    assert (next(steps), chosen(), steps.send(7), chosen()) == ("times_4", "native", (7, "times_5"), "native")
    assert (list(steps), chosen()) == (["times_5"], "native")


def test_decorates_an_async_generator():
    @attention_provider("times_2")
    async def stream():
        yield chosen()
        with attention_provider("times_3"):
            await asyncio.sleep(0)
            yield chosen()
        yield chosen()

    async def consume():
        return [(inside, chosen()) async for inside in stream()]

    assert asyncio.run(consume()) == [("times_2", "native"), ("times_3", "native"), ("times_2", "native")]


def test_a_generator_that_is_closed_early_cleans_up_in_its_block():
    seen = []

    @attention_provider("times_2")
    def generator():
        try:
            yield
        finally:
            seen.append(chosen())

    steps = generator()
    next(steps), steps.close()
    assert (seen, chosen()) == (["times_2"], "native")


def test_bind_reaches_the_body_of_a_coroutine():
    async def later():
        return chosen()

    with attention_provider("times_2"):
        bound = bind(later)
    assert asyncio.run(bound()) == "times_2"


def test_new_threads_see_the_default_and_not_the_block():
    set_default_provider("times_2")
    with attention_provider("times_3"):
        assert in_thread(chosen) == "times_2"


def test_bind_keeps_the_choice_of_its_time():
    from_default = bind(chosen)
    with attention_provider("times_2"):
        from_block = bind(chosen)
    set_default_provider("times_3")
    with attention_provider("times_4"):
        assert (from_default(), from_block(), in_thread(from_block)) == ("native", "times_2", "times_2")
        assert chosen() == "times_4"


def test_an_interceptor_outlives_inner_blocks_and_is_bound(monkeypatch):
    def call():
        return attention_dispatch(*QKV)

    monkeypatch.setattr(state, "interceptor", lambda arguments, choice: choice.chain.provider)
    with attention_provider("native"):
        assert call() == "native"
        later = bind(call)
    monkeypatch.undo()
    assert in_thread(later) == "native" and isinstance(call(), torch.Tensor)


def test_eight_threads_and_eight_tasks_keep_their_own():
    names = [f"times_{n}" for n in range(1, 9)]

    def thread(name):
        with attention_provider(name), record() as calls:
            results = {attention_dispatch(ONE, ONE, ONE).item() for _ in range(625)}
        return results, providers(calls)

    async def task(name):
        results = set()
        with attention_provider(name), record() as calls:
            for _ in range(625):
                await asyncio.sleep(0)
                results.add(attention_dispatch(ONE, ONE, ONE).item())
        return results, providers(calls)

    async def tasks():
        return await asyncio.gather(*map(task, names))

    with ThreadPoolExecutor(8) as pool:
        from_threads = pool.map(thread, names)
        from_tasks = asyncio.run(tasks())
    expected = [({n}, [name] * 625) for n, name in enumerate(names, 1)]
    assert list(from_threads) == expected and from_tasks == expected
    assert state.block is None


def test_memory_is_flat_over_changing_lengths_masks_and_options():
    q = torch.randn(1, 1, 128, 2)

    def calls(start, stop):
        for step in range(start, stop):
            rows, keys = q[:, :, : 1 + step % 97], q[:, :, : 1 + step % 103]
            keep = torch.rand(1, keys.shape[2]) < 0.9
            mask = keep if step % 2 else masks.key_padding(keep) & masks.sliding_window(step)
            with attention_provider("times_2,auto", min_seq=step + 90):
                attention_dispatch(rows, keys, keys, mask)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], sum(
            type(each) is torch.Tensor for each in gc.get_objects()
        )

    calls(0, 5000)
    tracemalloc.start()
    try:
        (size, count), (later_size, later_count) = calls(5000, 5100), calls(5100, 10000)
    finally:
        tracemalloc.stop()
    assert later_count == count
    assert later_size - size < 400_000  # The bounded cache of chains, when full.


def test_modules_keep_their_own_provider(installed):
    first, second = stack(1, 1), stack(1, 1)
    handles = [apply_provider(first, "times_2"), apply_provider(first[1], "times_3")]
    with attention_provider("times_4"):
        assert ran(first) + ran(second) == ["times_2", "times_3", "times_4", "times_4"]
    assert ran(first.forward) == ["times_2", "times_3"]
    for handle in handles * 2:
        handle.remove()
    assert ran(first) == ["native", "native"] and "forward" not in vars(first)


def test_the_latest_provider_wins_and_handles_go_in_any_order(installed):
    model = stack(1)
    older, newer = apply_provider(model, "times_2"), apply_provider(model, "times_3")
    assert ran(model) == ["times_3"]
    older.remove()
    assert ran(model) == ["times_3"]
    newer.remove()
    assert ran(model) == ["native"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_module_still_copies_and_pickles(installed, clone):
    model = stack(1)
    handle = apply_provider(model[0], "times_2", gain=2)
    twin = clone(model)
    handle.remove()
    torch.nn.init.zeros_(model[0].project.weight)
    torch.testing.assert_close(twin(X), stack(4)(X))
    assert list(inspect.signature(twin[0].forward).parameters) == ["x", "is_causal"]


def test_a_replica_runs_its_own_weights(installed):
    layer = stack(1)[0]
    apply_provider(layer, "times_2")
    replica = layer._replicate_for_data_parallel()
    replica.factor = 3
    torch.testing.assert_close(replica(X), stack(6)(X))


def test_a_module_that_fails_restores_the_choice(installed):
    model = stack(1)
    apply_provider(model, "times_2")
    with pytest.raises(RuntimeError):
        model(X[..., :3])
    assert chosen() == "native"


def test_apply_provider_reports_mistakes_at_once():
    with pytest.raises(UnknownProvider):
        apply_provider(stack(1), "nativ")
    with pytest.raises(InvalidArguments, match="pipe.transformer"):
        apply_provider(object(), "native")
    with pytest.raises(InvalidArguments, match="each child"):
        apply_provider(torch.nn.ModuleList(), "native")


def test_a_block_that_saw_no_call_warns_of_the_missing_install(monkeypatch, recwarn):
    monkeypatch.setattr(state, "dispatched", False)
    with pytest.warns(UserWarning, match=r"install\(\)"), attention_provider("times_2"):
        stack(1)(X)
    with attention_provider("times_2"):
        attention_dispatch(*QKV)
    assert not recwarn
