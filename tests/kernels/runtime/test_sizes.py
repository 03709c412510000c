"""A formula gives what its function gives, or declines."""

import random
from unittest import mock

import pytest
import torch

from attention_dispatch.kernels.ops import programs
from attention_dispatch.kernels.ops.passes import Backward, Forward, Settings
from attention_dispatch.kernels.runtime import binary
from attention_dispatch.kernels.runtime.program import layouts_of
from attention_dispatch.kernels.runtime.sizes import fixed, generalised
from attention_dispatch.kernels.tiles.storage import tile_shape
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from tests.kernels import offline


def waves(call):
    (items, programs), band, name = call
    tail = items % programs or None
    return (
        [-(-items // programs), min(items, 7) << 1, tail],
        band._replace(upper=3 - items),
        fixed(programs),
        name,
    )


def test_it_holds_for_sizes_that_answer_alike():
    formula = generalised(waves, ((10, 4), Band(2, None), "x"))
    assert formula(((23, 4), Band(-9, None), "x")) == ((6, 14, 3), Band(-9, -20), 4, "x")
    assert type(formula(((23, 4), Band(-9, None), "x"))[1]) is Band


@pytest.mark.parametrize(
    "other",
    [
        ((5, 4), Band(2, None), "x"),
        ((12, 4), Band(2, None), "x"),
        ((10, 3), Band(2, None), "x"),
        ((10, 4), Band(None, None), "x"),
        ((10, 4), Band(2, 0), "x"),
        ((10, 4), Band(2, None), "y"),
        ((10, 4, 1), Band(2, None), "x"),
        (None, Band(2, None), "x"),
    ],
)
def test_it_declines_all_others(other):
    assert generalised(waves, ((10, 4), Band(2, None), "x"))(other) is None


@pytest.mark.parametrize("escape", [hash, range, float, int, lambda size: [1, 2][size]])
def test_a_size_cant_be_used_unnoted(escape):
    with pytest.raises(TypeError):
        generalised(escape, 1)


def as_tuples(tree):
    return tuple(map(as_tuples, tree)) if isinstance(tree, (tuple, list)) else tree


def random_job(kind, draw):
    """Kinds differ in all else, and jobs of one kind in their sizes."""
    dim, dtype = kind.choice([32, 64, 72, 128, 256]), kind.choice([torch.bfloat16] * 3 + [torch.float32])
    qk, tau = (
        kind.choice([(None, -1.0), (None, -1.0), ("int8", -1.0), ("fp8", 0.1)])
        if dtype.itemsize == 2
        else (None, -1.0)
    )
    batch, kv_heads = (draw.choice([1, 2, 9]) for _ in range(2))
    q_len, k_len = (
        draw.choice([1, 64, draw.randrange(2, 300), draw.randrange(300, 40000)]) for _ in range(2)
    )
    heads = kv_heads * draw.choice([1, 4])

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, k = (empty(batch, n, h, dim).transpose(1, 2) for n, h in ((q_len, heads), (k_len, kv_heads)))
    keep = kind.choice(
        [None, empty(batch, 1, 1, k_len, dtype=torch.bool), empty(1, 1, q_len, k_len, dtype=torch.bool)]
    )
    bias = kind.choice(
        [None, None, empty(1, heads, q_len, k_len), empty(batch, 1, 1, k_len), empty(1, 1, q_len, 1)]
    )
    sinks, dropout_p = kind.choice([None, empty(heads, dtype=torch.float32)]), kind.choice([0.0, 0.0, 0.1])
    band = kind.choice([OPEN, CAUSAL, Band(-draw.randrange(500), k_len - q_len)])
    settings = Settings(tile_shape(keep, bias, q_len, k_len), band, 0.1, None, dropout_p, qk, tau)
    tensors = [q, k, k, bias, sinks, empty(1, dtype=torch.int64) if dropout_p else None, None, keep]
    if kind.random() < 0.5:
        return Forward(settings, True), layouts_of(tensors), torch.device("cpu"), False
    tensors += [q, empty(batch, heads, q_len, dtype=torch.float32), q, None]
    work = Backward(settings, bias is not None, sinks is not None, False)
    return work, layouts_of(tensors), torch.device("cpu"), False


@pytest.mark.parametrize("capability", [89, 90])
def test_formulas_give_the_programs_that_the_kernels_host_code_does(capability):
    draw, reused = random.Random(0), 0
    with offline.gpu(capability), mock.patch.object(binary.Binary, "compile") as compile_one:
        for seed in range(30):
            formulas = []
            for _ in range(25):
                job = random_job(random.Random(seed), draw)
                expected = as_tuples(programs._draw_up(job))
                found = [arguments for formula in formulas if (arguments := formula(job))]
                reused += bool(found)
                if not found:
                    formulas.append(generalised(programs._draw_up, job))
                    found = [formulas[-1](job)]
                assert all(as_tuples(arguments) == expected for arguments in found), job
    assert reused > 20 and not compile_one.called


def test_decoding_needs_few_formulas():
    settings = Settings((), OPEN, 0.1, None, 0.0, None, -1.0)
    with offline.gpu(90), mock.patch.object(programs, "_draw_up", wraps=programs._draw_up) as draw_up:
        for k_len in range(2, 9000, 7):
            q, k = (torch.empty(4, 8, n, 128, dtype=torch.bfloat16, device="meta") for n in (4, k_len))
            programs.drafted(
                (Forward(settings, False), layouts_of([q, k, k, *[None] * 5]), torch.device("cpu"), False)
            )
    assert draw_up.call_count < 10
