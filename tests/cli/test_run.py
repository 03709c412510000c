"""`run`, and how it, `tune` and `audit` start a script."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import venv

import pytest

from attention_dispatch.cli import main
from tests.cli.commands import COMMAND, command, environment, reports
from tests.paths import ROOT

slow = pytest.mark.slow
ATTEND = """
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(times=1):
    x = torch.randn(1, 2, 8, 4)
    for _ in range(times):
        scaled_dot_product_attention(x, x, x)
"""


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def counts(done):
    return sorted((row["provider"], int(row["calls"])) for _, rows in reports(done.stderr) for row in rows)


@slow
@pytest.mark.parametrize("target", [["job/train.py"], ["-m", "train"], ["--", "python", "job/train.py"]])
def test_it_starts_a_script_as_python_would_and_reports_at_exit(tmp_path, target):
    script = """
        import sys, threading, sibling
        attend()
        thread = threading.Thread(target=attend)
        thread.start()
        thread.join()
        print(__name__, sys.argv[1:])
        sys.exit(3)
    """
    folder = write(tmp_path / "job" / "train.py", ATTEND, script).parent
    (folder / "sibling.py").touch()
    its_own = ["--report", "-h", "--", "a b"]
    cwd = folder if "-m" in target else tmp_path
    done = command("run", "--report", *target, *its_own, status=3, cwd=cwd, ATTN_PROVIDER="native_math")
    assert done.stdout == f"__main__ {its_own}\n"
    assert counts(done) == [("native_math", 2)]


OBSERVANT = """
import atexit, json, os, pickle, sys
seen = {"torch came early": "torch" in sys.modules, "file": __file__, "argv": sys.argv}
seen |= {"path": list(sys.path)}
seen |= {"names": sorted(set(globals()) - {"__annotations__"}), "spec": __spec__ and __spec__.name}
os.environ["OMP_NUM_THREADS"] = "1"
import torch
seen |= {"threads": torch.get_num_threads(), "loader": type(torch.__spec__.loader).__name__}

class Own:
    pass

@atexit.register
def tell():
    seen["pickled at exit"] = type(pickle.loads(pickle.dumps(Own()))).__name__
    with open(sys.argv[1], "w") as file:
        json.dump(seen, file)

torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 4))
"""


@slow
@pytest.mark.parametrize(
    ("ours", "target"),
    [
        (["run"], ["job/train.py"]),
        (["tune", "--providers", "native"], ["job/train.py"]),
        (["audit"], ["-m", "job.train"]),
    ],
)
def test_a_script_sees_what_it_would_under_python(tmp_path, ours, target):
    write(tmp_path / "job" / "train.py", OBSERVANT)
    words, threads = [*target, "seen.json"], {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment(**threads), check=True)
    expected = json.loads((tmp_path / "seen.json").read_text())
    (tmp_path / "seen.json").unlink()
    command(*ours, *words, cwd=tmp_path, **threads)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen == expected
    assert (seen["threads"], seen["torch came early"], seen["pickled at exit"]) == (1, False, "Own")
    assert os.path.isabs(seen["file"])


@slow
def test_every_kind_of_child_dispatches_and_reports_its_own_calls(tmp_path):
    script = """
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            attend(1)
            for times, method in ((2, "spawn"), (3, "fork")):
                worker = multiprocessing.get_context(method).Process(target=attend, args=(times,))
                worker.start()
                worker.join()
            with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends its worker by SIGTERM.
                pool.apply(attend, (4,))
            subprocess.run([sys.executable, "-c", "import train; train.attend(5)"], check=True)
    """
    write(tmp_path / "train.py", ATTEND, script)
    done = command("run", "--provider", "Native-Math", "--report", "train.py", cwd=tmp_path)
    assert counts(done) == [("native_math", times) for times in (1, 2, 3, 4, 5)]
    assert "no attention call" not in done.stderr


@slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_under_a_launcher_each_rank_reports(tmp_path, launcher):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if launcher == "accelerate":
        pytest.importorskip("accelerate")
        words = [
            "python",
            "-m",
            "accelerate.commands.accelerate_cli",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
        ]
        words += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    script = """
        torch.distributed.init_process_group("gloo")
        attend(3 + torch.distributed.get_rank())
        torch.distributed.destroy_process_group()
    """
    script = write(tmp_path / "train.py", ATTEND, script)
    done = command("run", "--provider", "native_math", "--report", *words, script, GLOO_SOCKET_IFNAME="lo")
    found = sorted((head[:6], row["calls"], row["provider"]) for head, (row,) in reports(done.stderr))
    assert found == [("rank 0", "3", "native_math"), ("rank 1", "4", "native_math")]
    assert "no attention call" not in done.stderr


@slow
def test_any_command_keeps_its_signals_and_status():
    done = command(
        "run", "sh", "-c", 'yes | head -1; echo "$1"; kill -HUP $$', "sh", "a $b", status=-signal.SIGHUP
    )
    assert (done.stdout, done.stderr) == ("y\na $b\n", "")  # With SIGPIPE ignored, `yes` would complain.


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_getaffinity")
def test_the_command_may_use_every_core_that_we_could():
    code = "import os; print(sorted(os.sched_getaffinity(0)))"
    done = command("run", "python", "-c", code, OMP_PROC_BIND="true")
    assert done.stdout == f"{sorted(os.sched_getaffinity(0))}\n"


@slow
def test_the_users_sitecustomize_runs_and_a_run_with_no_call_says_so(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", "OWN = 7")
    code = "import sys; print(sys.modules['sitecustomize'].OWN)"
    done = command("run", "--report", "python", "-c", code, path=[tmp_path / "site"], TMPDIR=str(tmp_path))
    assert done.stdout == "7\n" and "no attention call reached" in done.stderr
    assert not list(tmp_path.glob("attention-dispatch-*"))


@slow
@pytest.mark.parametrize(
    "words, status",
    [
        (["true"], 0),
        (["python", "-c", "import os; os.kill(os.getpid(), 9)"], -signal.SIGKILL),
        (["python", "-c", "import os; os.closerange(3, 999); log = open(os.devnull)"], 0),
    ],
    ids=["not Python", "killed", "closes its descriptors"],
)
def test_a_report_leaves_no_file_however_the_command_ends(tmp_path, words, status):
    done = command("run", "--report", *words, status=status, TMPDIR=str(tmp_path))
    assert not done.stderr and not list(tmp_path.iterdir())


@slow
def test_a_call_counts_for_the_python_that_a_shell_becomes_later(tmp_path):
    write(tmp_path / "train.py", ATTEND, "attend(2)")
    done = command("run", "--report", "sh", "-c", "python train.py && exec python -c pass", cwd=tmp_path)
    assert counts(done) == [("native", 2)] and "no attention call" not in done.stderr


@slow
def test_an_interpreter_without_the_package_goes_on_without_it(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    write(tmp_path / "torch.py", "OWN = 7")
    code = "import importlib.util as util; print(util.find_spec('xformers')); import torch; print(torch.OWN)"
    words = [*COMMAND, "run", "--replace", "all", tmp_path / "other/bin/python", "-c"]
    move = f"import os, sys; os.chdir({str(tmp_path)!r}); "
    variables = environment() | {"PYTHONPATH": ""}
    done = subprocess.run([*words, move + code], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "None\n7\n"), done.stderr
    assert "keeps SDPA" in done.stderr


@slow
def test_drop_ins_are_found_before_torch_is_imported(tmp_path):
    script = """
        import importlib.metadata as metadata, importlib.util as util, sys
        assert util.find_spec("xformers") and util.find_spec("flash_attn")
        version = metadata.version("flash-attn")
        assert "flash_attn_3" in metadata.packages_distributions()["flash_attn_interface"]
        assert "torch" not in sys.modules
        from flash_attn.flash_attn_interface import flash_attn_func
        import flash_attn, torch, xformers.ops
        assert version == flash_attn.__version__ == metadata.version("flash_attn")
        assert flash_attn.__spec__.name == "attention_dispatch.drop_in.flash_attn"
        flash_attn_func(*torch.randn(3, 1, 8, 2, 16).bfloat16())
        xformers.ops.memory_efficient_attention(*torch.randn(3, 1, 8, 2, 16).bfloat16())
    """
    script = write(tmp_path / "train.py", script)
    done = command("run", "--provider", "native_math", "--report", script, ATTN_REPLACE="all")
    assert counts(done) == [("native_math", 2)]


@slow
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_config_alone_can_name_the_dispatcher(tmp_path, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = {"model_type": "llama", "vocab_size": 8, "attn_implementation": "attention_dispatch", **sizes}
    write(tmp_path / "config.json", json.dumps(config | {"bos_token_id": 0, "eos_token_id": 1}))
    scripts = {
        "transformers": """
            import transformers.modeling_utils
            from transformers import AutoConfig, AutoModel
            import torch
            model = AutoModel.from_config(AutoConfig.from_pretrained("."))
            model(torch.zeros(1, 4, dtype=torch.long))
            print(model.config._attn_implementation)
        """,
        "diffusers": """
            from diffusers.models.attention_dispatch import dispatch_attention_fn
            import json, torch
            backend = json.load(open("config.json"))["attn_implementation"]
            for _ in range(2):
                dispatch_attention_fn(*torch.randn(3, 1, 8, 2, 4), backend=backend)
            print(backend)
        """,
    }
    script = write(tmp_path / "train.py", scripts[library])
    done = command("run", "--replace", "all", "--report", script, cwd=tmp_path)
    assert done.stdout == "attention_dispatch\n" and counts(done) == [("native", 2)]
    assert "has gone" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run absent.py", "no file absent.py"),
        ("run job.sh", "put bash before it"),
        ("run --provider fp9 job.py", "did you mean 'fp8'"),
        ("run --provider fp8:min_sek=0 job.py", "no option 'min_sek'"),
        ("run --provider fp8:min_seq job.py", "is not name=value"),
        ("run --replace xformer job.py", "did you mean 'xformers'"),
        ("tune --replace xformer job.py", "did you mean 'xformers'"),
        ("tune --providers fp8 job.py", "is lossy"),
        ("audit --provider fp9 job.py", "did you mean 'fp8'"),
        ("audit --max-error -1 job.py", "out of range"),
        ("audit absent.py", "no file absent.py"),
    ],
)
def test_a_bad_argument_fails_before_anything_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command was started"))
    write(tmp_path / "job.py"), write(tmp_path / "job.sh")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


TERMINATED = {
    "no handler": ("attend(2); terminate(); print('went on')", -signal.SIGTERM, ""),
    "stuck outside Python": (
        """
        import ctypes, threading
        attend(2)
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.5, terminate).start()
        libc.pthread_mutex_lock(mutex)
        """,
        -signal.SIGTERM,
        "",
    ),
    "one that chains and goes on": (
        """
        attend(2)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        own = lambda *event: earlier(*event) if callable(earlier) else print("saved")
        earlier = signal.signal(signal.SIGTERM, own)
        terminate()
        print("went on")
        """,
        0,
        "saved\nwent on\n",
    ),
    "one that exits at once": (
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); attend(2); terminate()",
        7,
        "",
    ),
    "an event loop's": (
        """
        import asyncio
        async def serve():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            attend(2), terminate()
            await stop.wait()
        asyncio.run(serve())
        print("went on")
        """,
        0,
        "went on\n",
    ),
}


@slow
@pytest.mark.parametrize("case", TERMINATED)
def test_sigterm_prints_the_report_and_then_does_what_it_would(tmp_path, case):
    script, status, printed = TERMINATED[case]
    terminate = "import os, signal\nterminate = lambda: os.kill(os.getpid(), signal.SIGTERM)"
    done = command("run", "--report", write(tmp_path / "train.py", ATTEND, terminate, script), status=status)
    assert done.stdout == printed and counts(done) == [("native", 2)]


@slow
def test_audit_names_the_bad_layer_of_an_unchanged_script(tmp_path):
    script = """
        import torch
        from flash_attn import flash_attn_func
        torch.manual_seed(0)
        layers = [torch.nn.TransformerEncoderLayer(64, 1, 64, 0.0, batch_first=True) for _ in range(3)]
        model = torch.nn.Sequential(*layers).eval().requires_grad_(False)
        model[1].self_attn.in_proj_weight[0] = 0
        model[1].self_attn.in_proj_weight[64] *= 1000
        flash_attn_func(*torch.randn(3, 1, 8, 2, 64).bfloat16())
        while True:
            model.forward(torch.randn(1, 128, 64))
    """
    options = [
        "--provider",
        "fp8_emulated:min_seq=0",
        "--max-error",
        "0.1",
        "--max-calls",
        "7",
        "--replace",
        "flash-attn",
    ]
    lines = command("audit", *options, write(tmp_path / "infer.py", script)).stdout.splitlines()
    assert {"Calls outside any module", "model: Sequential", "# 1 of 3 layers are over 0.1."} <= set(lines)
    assert [line.split()[:2] for line in lines if line.endswith("keep exact")] == [["1.self_attn", "2"]]
    assert lines[-1].startswith("apply_provider(model.get_submodule('1.self_attn'), 'auto')")


@slow
def test_a_script_that_fails_or_makes_no_call_is_not_tuned(tmp_path):
    failing = write(tmp_path / "failing.py", ATTEND, "attend(); raise SystemExit(5)")
    command("tune", failing, status=5, cwd=tmp_path)
    done = command("tune", write(tmp_path / "idle.py"), status=2, cwd=tmp_path)
    assert "nothing to tune" in done.stderr and not list(tmp_path.glob("*.json"))


@slow
def test_a_repositorys_own_statistics_module_is_left_alone(tmp_path):
    write(tmp_path / "job" / "statistics.py", "print('its analysis ran')")
    done = command("run", "--report", write(tmp_path / "job" / "train.py", ATTEND, "attend(3)"))
    assert done.stdout == "" and counts(done) == [("native", 3)]
