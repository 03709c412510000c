"""What reaches the CUDA driver, for which a stand-in is there."""

import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.runtime import binary, compiler, tma
from attention_dispatch.kernels.runtime.launch import apply, launch
from attention_dispatch.kernels.runtime.program import Program, draw_up, layouts_of
from attention_dispatch.kernels.runtime.signature import Address, Int64
from tests.kernels import offline


class Strided(NamedTuple):
    start: Any
    stride: Int64


@triton.jit
def scatter(out, source, at: tl.int64, count: tl.int32, step, factor, flag, absent, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    loaded = tl.load(source.start + index * source.stride, index < count)
    tl.store(out + index * step, tl.where(flag, loaded * factor, at.to(tl.float32)))


def call(out, x, count=5, step=3):
    launch(
        scatter, (7, 2), out, Strided(x, 1), Address(x, 8), count, step, 0.5, True, None, SIZE=64, num_warps=2
    )


def numbers(launched, formats):
    return [struct.unpack(*pair)[0] for pair in zip(formats, launched.parameters, strict=True)]


@pytest.fixture
def driver():
    with offline.gpu(90) as stand_in:
        yield stand_in


def test_each_argument_arrives_in_the_width_that_the_binary_has(driver):
    out, x = torch.empty(2, 64)
    call(out, x, -5, 2**33 + 1)
    (launched,) = driver.launches
    addresses = [out.data_ptr(), x.data_ptr(), 1, x.data_ptr() + 8]
    assert numbers(launched, "QQqQiqf?QQ") == [*addresses, -5, 2**33 + 1, 0.5, True, 0, 0]
    assert (launched.grid, launched.threads, launched.dependent) == ((7, 2, 1), 64, False)


def test_only_undeclared_integers_and_alignment_make_new_binaries(driver):
    out, x = torch.empty(2, 68)
    for count in (1, 16, 33):
        call(out, x, count)
    assert len(driver.functions) == 1
    call(out, x, step=1)
    call(out, x, step=32)
    call(out[1:], x)
    assert len(driver.functions) == 4
    assert numbers(driver.launches[3], "QQqQif?QQ")[4:6] == [5, 0.5]  # A 1 is compiled in.


def program_of(function, *tensors):
    program = Program(*draw_up(function, layouts_of(tensors), tensors[0].device))
    compiler.require(program.binaries)
    return program


def test_a_program_gives_each_call_its_own_inputs_results_and_scratch(driver):
    def function(x):
        out, first, second = x.new_empty((64,)), x.new_empty((300,)), x.new_empty((5,))
        for target, source in ((first, x.narrow(0, 4, 8)), (second, first), (out, second)):
            call(target, source)
        return out, None

    program, held = program_of(function, torch.empty(64)), []
    for x in torch.empty(3, 64):
        out, nothing = program(x)
        (first, given), (second, from_first), (result, from_second) = (
            numbers(launched, "QQqQiif?QQ")[:2] for launched in driver.launches[-3:]
        )
        assert (given, from_first, from_second, result) == (x.data_ptr() + 16, first, second, out.data_ptr())
        assert (
            second >= first + 1200 and nothing is None and out.data_ptr() not in [y.data_ptr() for y in held]
        )
        held.append(out)


def test_torch_steps_fills_and_results_that_are_views():
    def function(x):
        zeros, padded = x.new_full((2, 3), 0), x.new_empty((2, 5))
        apply(lambda a, b, out: out.copy_(a + b), zeros, x.select(0, 1).contiguous(), padded.narrow(1, 1, 3))
        return padded.narrow(1, 1, 3), x.new_full((2,), -1, dtype=torch.int32)

    program = program_of(function, torch.empty(2, 3, 2).mT)
    for x in torch.randn(3, 2, 3, 2).mT:
        out, ones = program(x)
        assert torch.equal(out, x[1]) and ones.tolist() == [-1, -1]


def test_threads_do_not_share_parameter_memory(driver):
    out, inputs = torch.empty(64), torch.empty(4, 64)
    program, together, launch_kernel = (
        program_of(lambda x: [call(out, x)], inputs[0]),
        threading.Barrier(4),
        driver.cuLaunchKernelEx,
    )

    def launch_when_all_have_written(*arguments):
        together.wait(10)
        return launch_kernel(*arguments)

    driver.cuLaunchKernelEx = launch_when_all_have_written
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(program, inputs))
    assert {numbers(one, "QQqQiif?QQ")[1] for one in driver.launches} == {x.data_ptr() for x in inputs}


def test_a_tensor_map(driver):
    found = tma.Maps(tma.Format(torch.bfloat16, (1, 1, 64, 128)), (1, 3, 100, 64), (7, 64, 192, 1))[4096]
    modes, sizes, byte_strides, box = (9, 0, 3, 2, 0), (64, 100, 3, 1), (384, 128, 32), (64, 64, 1, 1)
    assert struct.unpack_from("Q8x5B11Q", found) == (4096, *modes, *sizes, *byte_strides, *box)
    assert struct.unpack("8q", found[128:]) == (1, 3, 100, 64, 16, 64, 192, 1)


@pytest.mark.parametrize(
    "version, rows, cleared", [(13010, 100, True), (13010, 1024, False), (13020, 100, False)]
)
def test_the_bit_that_old_drivers_set_on_small_tensors(driver, version, rows, cleared):
    driver.version = version
    driver.cuTensorMapEncodeTiled = lambda encoded, *_: encoded.__setitem__(slice(None), b"\xff" * 128)
    found = tma.Maps(tma.Format(torch.float32, (16, 32)), (rows, 32), (32, 1))[4096]
    assert struct.unpack_from("2Q", found)[1] == 2**64 - 1 - cleared * 2**21


def test_a_cache_that_cant_be_written(driver, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Even root can't make a folder under it.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    call(*torch.empty(2, 64))
    assert len(driver.launches) == 1 and triton.knobs.cache.dir == str(tmp_path / "file" / "cache")


def test_slow_compiles_run_side_by_side_and_say_so_once(driver, capsys, monkeypatch):
    together, compile_one = threading.Barrier(2), binary.Binary.compile

    def slowly(self, parsing):
        parsing(time.sleep)(0.05)
        together.wait(10)
        return compile_one(self, lambda stage: stage)

    monkeypatch.setattr(binary.Binary, "compile", slowly)
    monkeypatch.setattr(compiler, "_QUIET_SECONDS", 0.01)
    compiler._tell_once.cache_clear()
    for steps in ((1, 3), (16, 2**40)):
        program_of(lambda x, steps=steps: [call(x, x, step=step) for step in steps], torch.empty(64))
    assert len(driver.functions) == 4 and capsys.readouterr().err.count("compiling GPU kernels") == 1


@pytest.mark.parametrize(
    "fault, cause",
    [
        (
            lambda driver: mock.patch("triton.compile", side_effect=ValueError("no")),
            "compiled .ValueError: no",
        ),
        (lambda driver: mock.patch("triton.runtime.jit.mangle_type", None), "compiled .TypeError"),
        (lambda driver: mock.patch.object(driver, "cuModuleLoadData", lambda *_: 218), "loaded .*error 218"),
        (lambda driver: mock.patch.object(driver, "shared_bytes", -1), "loaded .*shared memory"),
        (lambda driver: mock.patch.object(binary, "_SCRATCH_POINTERS", 1), "loaded .*passes parameters"),
    ],
)
def test_a_failure_names_its_cause_launches_nothing_and_is_not_tried_again(driver, fault, cause):
    with fault(driver), pytest.raises(KernelFailure, match=cause):
        call(*torch.empty(2, 64))
    with pytest.raises(KernelFailure, match=cause):
        call(*torch.empty(2, 64))
    assert not driver.launches
