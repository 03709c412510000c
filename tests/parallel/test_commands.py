"""The examples, and `bench` under torchrun."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed as dist

from attention_dispatch import cli
from attention_dispatch.bench.results import Results
from attention_dispatch.utils.files import read_versioned
from tests.doc_blocks import blocks
from tests.parallel.models import MODEL_ROUNDING
from tests.parallel.worlds import LOOPBACK, world
from tests.paths import ROOT

pytestmark = pytest.mark.slow


EXAMPLES = ROOT / "examples" / "parallel"
pytest.importorskip("diffusers")
pytest.importorskip("transformers")


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    command += ["--nproc-per-node=2", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_example(name, arguments):
    """As torchrun would, but in ranks that have already started."""
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(dist.get_world_size())),
        mock.patch("torch.cuda.device_count", return_value=0),
        mock.patch.multiple(sys, argv=[name, *arguments], path=[str(EXAMPLES), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


def last_figures(text):
    return [float(line.split()[-1]) for line in text.splitlines()]


@pytest.mark.parametrize("name, strategy", [("wan.py", "ring"), ("flux.py", "ulysses")])
def test_a_pipeline_makes_what_one_rank_makes(name, strategy):
    printed = world(2).run(run_example, name=name, arguments=["--strategy", strategy])[0]
    assert printed.startswith("2 ranks") and last_figures(printed)[0] < MODEL_ROUNDING


def test_training_follows_one_process_however_the_ranks_are_arranged():
    def losses(size, *arguments):
        return last_figures(world(size).run(run_example, name=script.name, arguments=[*steps, *arguments])[0])

    script, steps = EXAMPLES / "train_causal_lm.py", ["--steps", "4"]
    expected = losses(1)
    assert len(expected) == 4 and expected[-1] < expected[0] - 0.3
    same = pytest.approx(expected, abs=1e-4)
    assert last_figures(torchrun(script, *steps, "--strategy", "ring")) == same
    assert losses(4, "--replicas", "2", "--wrapper", "ddp") == same


def test_the_manuals_block_runs_under_torchrun(tmp_path):
    (block,) = [x for x in blocks(ROOT / "docs" / "context-parallelism.md") if x.needs == "torchrun"]
    one_write = "print(f'{own.shape[2]} ', end='')"  # Two writes a rank could interleave.
    (tmp_path / "block.py").write_text(block.code + one_write)
    assert sorted(torchrun(tmp_path / "block.py").split()) == ["50", "51"]


def test_bench_under_torchrun(tmp_path):
    flags = ["--shape", "1,3,101,16", "--mask", "causal", "--providers", "native", "native_flash"]
    printed = torchrun(
        "-m", "attention_dispatch", "bench", *flags, "--layout", "Zigzag", "--json", tmp_path / "r"
    )
    assert printed.count("ring over 2 ranks, zigzag, gloo") == 2  # Once for each pass, from one rank.
    measurements = read_versioned(tmp_path / "r", Results).measurements
    assert len(measurements) == 12
    for one in measurements:
        if (one.workload, one.contender) == ("1x3x101x16-ring", "native"):
            assert one.status == "declined" and "lse" in one.reason
        else:
            assert one.error < MODEL_ROUNDING and one.speedups["sdpa"] > 0 and one.peak_mib > 0


def test_bench_refuses_the_flags_of_ranks_in_one_process(capsys):
    assert cli.main(["bench", "--strategies", "ring"]) == 2
    assert "torchrun" in capsys.readouterr().err
