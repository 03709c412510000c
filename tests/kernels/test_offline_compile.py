"""Compiles every family of kernels for named GPUs, without needing one, and reads the machine code."""

import contextlib
import os
import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from attention_dispatch import masks
from attention_dispatch.kernels import merge_kernel
from attention_dispatch.kernels.fp8 import quantise
from attention_dispatch.kernels.ops import families
from attention_dispatch.kernels.portable import backward_8bit_inputs, uneven_offsets
from attention_dispatch.kernels.problem import Part, Problem
from attention_dispatch.kernels.tiles import analyse, intersect, lists, structured, visible
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from attention_dispatch.masks.rule import rule_of
from tests.kernels import offline

pytestmark = pytest.mark.slow


# (batch, q_len, k_len). Triton would compile anew for a size of 1, or one that 16 does not divide.
SIZES = [(2, 512, 512), (1, 1001, 333), (3, 1, 4173), (16, 129, 2)]


@contextlib.contextmanager
def compiling(capability):
    """Yields a list that receives each launch's `Binary`. One that does not fit the GPU raises."""
    with offline.gpu(capability) as driver:
        yield driver.binaries
    assert driver.binaries


def problem_of(
    dim, sizes=SIZES[0], *, dtype=torch.bfloat16, masked=False, biased=False, value_dim=None, **features
):
    batch, q_len, k_len = sizes
    q, k, v = (torch.empty(batch, *shape, dim, dtype=dtype) for shape in ((4, q_len), (2, k_len), (2, k_len)))
    if biased:
        features["bias"] = torch.empty(1, 4, q_len, k_len, dtype=dtype)
    if masked or biased:
        keep = torch.ones(batch, 1, q_len, k_len, dtype=torch.bool)
        with mock.patch.object(analyse, "launch"):  # The analysis has a test of its own.
            features["tiles"] = analyse.TileMask(*analyse.from_dense(keep, None, q_len, k_len))
    if "dropout_p" in features:
        features["seed"] = torch.zeros(1, dtype=torch.long)
    return Problem(q, k, v[..., :value_dim], 0.1, **features)


def run(family, part, problem, **options):
    """Launches one of a family's three entry points."""
    module = getattr(families.named(family), part)
    assert options.get("any_length") or module.decline(problem) is None
    if part == "forward":
        module.forward(problem, True)
    elif part == "forward_8bit":
        module.forward(problem, True, options.get("qk", "int8"), options.get("tau", -1.0))
    else:
        out, lse = torch.empty_like(problem.query), torch.empty(problem.query.shape[:3])
        module.backward(problem, out, lse, out, None, bias_grad=family == "portable")


def multiplying(binaries):
    """The launches that use the tensor cores."""
    return [binary for binary in binaries if re.search(r"\b[HIQ]G?MMA\.", binary.sass)]


def waits_after_every_product(binary):
    """ptxas does this, with no more than a note, when it can't prove that Hopper's products may overlap."""
    return binary.sass.count("WARPGROUP.DEPBAR") >= binary.sass.count("GMMA.")


def overwritten_queries(binary):
    """The registers that an inner loop multiplies by keys, as the next round will, and yet writes."""
    lines = [line.split(maxsplit=1) for line in binary.sass.splitlines()]
    lines = [(int(address, 16), re.sub(r"^@\S+\s+", "", text)) for address, text in lines]
    jumps = [(re.match(r"BRA .*?0x(\w+)", text), address) for address, text in lines]
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    found = set()
    for start, end in loops:
        body = "\n".join(text for address, text in lines if start <= address <= end)
        if not re.search("UTMASTG|EXIT", body):  # Or it holds a whole block's work, and new queries.
            queries = re.findall(r"^[HI]GMMA\S* R\d+, R(\d+), gdesc\[\w+\],", body, re.M)
            written = set(map(int, re.findall(r"^\S+ R(\d+)[.,]", body, re.M)))
            found |= written & {int(first) + part for first in queries for part in range(4)}
    return found


def assert_no_recompile(binaries):
    names = [binary.name for binary in {id(binary): binary for binary in binaries}.values()]
    assert len(names) == len(set(names)) < len(binaries), names


HOPPER_CALLS = [
    ("forward", 128, {}, {}, ["HGMMA"]),
    ("forward", 64, {"sizes": (2, 1024, 1024)}, {}, ["HGMMA"]),
    ("forward", 64, {"masked": True, "band": CAUSAL, "dtype": torch.half}, {}, ["HGMMA"]),
    ("forward", 256, {"biased": True, "softcap": 30.0}, {}, ["HGMMA"]),
    ("forward_8bit", 128, {}, {}, ["IGMMA", "QGMMA"]),
    (
        "forward_8bit",
        64,
        {"masked": True, "band": CAUSAL, "dtype": torch.half},
        {"qk": "fp8", "tau": 0.1},
        ["QGMMA"],
    ),
    ("forward_8bit", 128, {"band": CAUSAL}, {}, ["HGMMA", "IGMMA", "QGMMA"]),
    ("forward_8bit", 64, {}, {}, ["IGMMA", "QGMMA"]),
    ("forward_8bit", 64, {"band": CAUSAL}, {}, ["HGMMA", "IGMMA", "QGMMA"]),
    ("forward", 512, {}, {}, ["HGMMA"]),
    ("forward", 192, {"band": CAUSAL, "value_dim": 128}, {}, ["HGMMA"]),
    ("backward", 128, {}, {}, ["HGMMA"]),
    ("backward", 256, {"masked": True}, {}, ["HGMMA"]),
    ("backward", 64, {"biased": True, "band": CAUSAL}, {}, ["HGMMA"]),
]


@pytest.mark.parametrize(("part", "dim", "features", "options", "products"), HOPPER_CALLS, ids=str)
def test_hopper_kernels(part, dim, features, options, products):
    with compiling(90) as binaries:
        run("hopper", part, problem_of(dim, **features), **options)
    kernel = multiplying(binaries)[0]
    for instruction in (*products, "UTMALDG", "USETMAXREG"):  # Then TMA, and warps with their own registers.
        assert instruction in kernel.sass
    assert not waits_after_every_product(kernel)
    assert part == "backward" or not overwritten_queries(kernel)


@pytest.mark.parametrize(("part", "dim", "features", "options", "products"), HOPPER_CALLS, ids=str)
def test_hopper_kernels_spill_little(part, dim, features, options, products):
    with compiling(90) as binaries:
        run("hopper", part, problem_of(dim, **features), **options)
    assert max(binary.stack_bytes for binary in binaries) <= (128 if features else 32)


def test_hopper_reads_a_bias_in_pairs_where_it_can():
    with compiling(90) as binaries:
        for sizes in SIZES[:2]:
            problem = problem_of(64, sizes, biased=True)
            run("hopper", "forward", problem._replace(bias=problem.bias[:, :1]))
    paired, odd = multiplying(binaries)
    assert "LDG.E.U16" not in paired.sass and "LDG.E.U16" in odd.sass


@pytest.mark.parametrize("part", families.PARTS)
def test_hopper_kernels_serve_every_length(part):
    bands = [OPEN, CAUSAL, Band(-16, 1)]
    # In 8 bits, rows that see different keys have a kernel of their own.
    for sharing in (bands[:1], bands[1:]) if part == "forward_8bit" else (bands,):
        with compiling(90) as binaries:
            for sizes in SIZES:
                for band in sharing:
                    run("hopper", part, problem_of(128, sizes, band=band), any_length=True)
        assert_no_recompile(binaries)


@pytest.mark.parametrize("part", ["forward", "backward"])
def test_portable_kernels_on_hopper_serve_every_length(part):
    with compiling(90) as binaries:
        for sizes in SIZES:
            run("portable", part, problem_of(64, sizes, masked=True, dropout_p=0.1))
    for kernel in multiplying(binaries):
        assert "HGMMA" in kernel.sass and not waits_after_every_product(kernel)
        assert "LDGSTS.E.BYPASS.128" in kernel.sass  # Blocks are prefetched, 16 bytes at a time.
        assert kernel.stack_bytes <= 256
    assert_no_recompile(multiplying(binaries))


@pytest.mark.parametrize(
    ("capability", "part", "dim", "dtype", "products"),
    [
        (80, "forward", 64, torch.half, ["HMMA.16816.F32 "]),
        (86, "forward", 256, torch.float32, ["HMMA.1688.F32.TF32"]),
        (86, "backward", 256, torch.float32, ["HMMA.1688.F32.TF32"]),
        (86, "backward", 128, torch.bfloat16, ["HMMA.16816.F32.BF16"]),
        (89, "forward_8bit", 128, torch.bfloat16, ["IMMA", "QMMA"]),
        (90, "forward", 128, torch.float32, ["HGMMA"]),
    ],
    ids=str,
)
def test_portable_kernels_with_every_feature(capability, part, dim, dtype, products):
    features = {"biased": True, "softcap": 30.0, "dropout_p": 0.1, "sinks": torch.zeros(4)}
    with compiling(capability) as binaries:
        run("portable", part, problem_of(dim, dtype=dtype, **features))
    assert len(multiplying(binaries)) == (3 if part == "backward" else 1)
    for kernel in multiplying(binaries):
        assert all(instruction in kernel.sass for instruction in products)


@pytest.mark.parametrize(
    ("capability", "dim", "sizes", "part", "kernels"),
    [
        (90, 64, (2, 128, 128), "forward", ["_forward"]),
        (90, 128, (2, 128, 128), "backward", ["_short_backward"]),
        (86, 64, (2, 128, 128), "backward", ["_short_backward"]),
        (90, 128, (2, 4, 4096), "forward", ["_decode"]),
        (86, 512, (2, 1, 4096), "forward", ["_decode"]),
        (90, 512, (2, 256, 256), "forward", ["_forward"]),
    ],
    ids=str,
)
def test_kernels_that_read_masks_as_they_are(capability, dim, sizes, part, kernels):
    shape = sizes[0], 1, *sizes[1:]
    masks = {"keep": torch.empty(shape, dtype=torch.bool), "bias": torch.empty(shape)}
    with compiling(capability) as binaries:
        run("portable", part, problem_of(dim, sizes, softcap=30.0, **masks))
    assert [kernel.name for kernel in multiplying(binaries)] == kernels


def test_decoding_prefetches_keys_and_serves_every_length():
    with compiling(90) as binaries:
        for k_len in (2, 256, 1001, 32768):
            keep = torch.empty(2, 1, 1, k_len, dtype=torch.bool)
            run("portable", "forward", problem_of(128, (2, 1, k_len), keep=keep))
    assert_no_recompile(binaries)
    assert "LDGSTS.E.BYPASS.128" in binaries[0].sass and not binaries[0].stack_bytes


@pytest.mark.parametrize("bias_rows", [1, 512])
def test_the_widest_backward_fits_hopper_with_every_feature(bias_rows):
    problem = problem_of(
        256, masked=True, softcap=30.0, dropout_p=0.1, bias=torch.empty(1, 4, bias_rows, 512)
    )
    with compiling(90) as binaries:
        run("portable", "backward", problem)
    with_key, with_value = (binary for binary in binaries if binary.name == "grad_key_value_kernel")
    assert with_value.sass.count("GMMA.") < with_key.sass.count("GMMA.")


def test_only_a_bias_for_each_small_head_leaves_the_exact_hopper_forward():
    def stays(dim, bias, part="forward"):
        return (
            getattr(families.named("hopper"), part).decline(problem_of(dim, masked=True, bias=bias)) is None
        )

    by_head = torch.empty(1, 4, 512, 512)
    assert not stays(64, by_head)
    assert stays(128, by_head) and stays(64, by_head, "forward_8bit")
    assert stays(64, by_head[:, :1]) and stays(64, by_head[:, :1].expand(2, 4, -1, -1))
    assert stays(64, by_head[:, :, :1])


def test_quantiser():
    with compiling(90) as binaries:
        for sizes in SIZES:
            quantise.quantise(problem_of(128, sizes), "int8", interleave=True)
    assert_no_recompile(binaries)
    assert "LDG.E.128" in binaries[0].sass and "STG.E.128" in binaries[0].sass
    with compiling(89) as binaries:
        for sizes in SIZES:
            problem = problem_of(64, sizes)
            backward_8bit_inputs.centred(problem, torch.empty(problem.query.shape[:3]), "fp8", -1.0)
    assert_no_recompile([binary for binary in binaries if binary is not binaries[0]])  # Less the means.
    assert all("E4M3" in binary.sass for binary in binaries[1:3])
    assert max(binary.stack_bytes for binary in binaries) <= 128  # Its registers are capped.


def test_running_uneven_heads_again():
    with compiling(89) as binaries:
        for sizes in SIZES:
            problem = problem_of(64, sizes)._replace(band=CAUSAL)
            inputs, lse, _, uneven = backward_8bit_inputs.centred(
                problem, torch.empty(problem.query.shape[:3]), "int8", -1.0
            )
            uneven_offsets.redo(inputs, uneven, problem.query, lse, problem.query, None)
    assert_no_recompile([binary for binary in binaries if binary is not binaries[0]])  # Less the means.


def test_tile_analysis():
    with compiling(80) as binaries:
        for batch, q_len, k_len in [(2, 512, 512), (1, 1001, 336), (3, 1, 4176)]:
            dense = analyse.from_dense(
                torch.ones(batch, 1, q_len, k_len, dtype=torch.bool), None, q_len, k_len
            )
            rule = rule_of(masks.prefix_lm([5] * batch), q_len, k_len, torch.device("cpu"))
            tiles = intersect.intersect(structured.from_rule(rule, 2**30), dense)
            problem = problem_of(64, (batch, q_len, k_len))._replace(tiles=tiles)
            lists.by_query(problem._replace(band=CAUSAL), 2)
            visible.visible_keys(problem)
    assert_no_recompile(binaries)
    assert ".128" in binaries[0].sass and not any(binary.stack_bytes for binary in binaries)


def test_merge():
    with compiling(90) as binaries:
        for batch, q_len, _ in SIZES:
            out = torch.empty(batch, 4, q_len, 128, dtype=torch.bfloat16)
            merge_kernel.merge_fused([Part(out, torch.empty(batch, 4, q_len))] * 2, out)
    assert_no_recompile(binaries)
    assert "LDG.E.128" in binaries[0].sass and not binaries[0].stack_bytes
