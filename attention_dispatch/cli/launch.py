"""Hands this process over to the user's command, in an environment that makes every Python under it dispatch.

The command keeps our process id, so its signals, terminal and exit status need no passing on.
"""

import argparse
import ctypes
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.integrations import replacement, wan
from attention_dispatch.reporting import first_call
from attention_dispatch.utils.paths import typed_path

_STARTUP = Path(__file__).with_name("startup")
# `install` acts on these once they are imported. If one were the first to import torch, it would be half run.
_WATCHED = (
    "transformers.modeling_utils",
    "transformers.modeling_flash_attention_utils",
    "diffusers.utils.import_utils",
    "diffusers.models.attention",
    "diffusers.models.attention_dispatch",
    "diffusers.models.attention_processor",
    wan.MODULE,
)
# Before any provider's library is loaded, as those set variables of their own.
_GIVEN = dict(os.environ)


def add_arguments(parser: argparse.ArgumentParser, metavar: str, summary: str, required: bool = True) -> None:
    parser.add_argument(
        "--replace", action="append", metavar="NAMES",
        help=f"our drop-ins for all, or some of {','.join(replacement.LIBRARIES)}; default: ATTN_REPLACE",
    )  # fmt: skip
    parser.add_argument("-m", dest="is_module", action="store_true", help=f"{metavar} is a module's name")
    parser.add_argument("words", nargs=argparse.PARSER, metavar=metavar, help=summary).required = required


def words_of(args: argparse.Namespace) -> list[str]:
    first, *rest = args.words[1:] if args.words[0] == "--" else args.words
    return [os.path.expanduser(first), *rest]


def python() -> list[str]:
    """This interpreter, with the flags that it was given: torchrun passes -u."""
    flags = ["-u"] * getattr(sys.stdout, "write_through", False) + ["-O"] * sys.flags.optimize
    flags += ["-B"] * sys.flags.dont_write_bytecode + ["-s"] * sys.flags.no_user_site
    flags += [f"-W{option}" for option in sys.warnoptions]
    flags += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    return [sys.executable, *flags]


def measure_script(
    args: argparse.Namespace, command: str, options: dict[str, Any], **variables: str
) -> NoReturn:
    """Runs the script inside `measuring(**options)` of the command's module."""
    words = words_of(args)
    if not args.is_module and not typed_path(words[0]).exists():
        raise InvalidArguments(f"there is no file {words[0]}; name a Python script, or pass -m MODULE")
    job = {"pid": os.getpid(), "command": command, "max_calls": args.max_calls, "options": options}
    runner = [*python(), str(_STARTUP / "script.py"), *["-m"] * args.is_module]
    become([*runner, *words], args.replace, {**variables, "_ATTN_RUN_MEASURE": json.dumps(job)})


def become(
    command: list[str], replace: list[str] | None, variables: dict[str, str], report: bool = False
) -> NoReturn:
    libraries = replacement.parse(_GIVEN.get("ATTN_REPLACE") if replace is None else replace)
    aliases = {name: replacement.LIBRARIES[name] for name in libraries}
    drop_ins = [f"{name}:{alias.distribution}:{alias.version}" for name, alias in aliases.items()]
    dependents = {name for alias in aliases.values() for name in alias.dependents}
    search = _GIVEN["PYTHONPATH"].split(os.pathsep) if _GIVEN.get("PYTHONPATH") else []
    environment = _GIVEN | variables
    environment |= {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(_STARTUP), *search])),
        "ATTN_REPLACE": ",".join(libraries),
        "_ATTN_RUN_PREFIX": sys.prefix,
        "_ATTN_RUN_DROP_INS": " ".join(drop_ins),
        "_ATTN_RUN_AWAITED": " ".join([*_WATCHED, *sorted(dependents)]),
    }
    if report:
        environment["_ATTN_RUN_REPORT"] = f"{os.getpid()}:{first_call.listen()}"
    for ignored in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores them, and the command would inherit that.
        signal.signal(ignored, signal.SIG_DFL)
    _release_cores()
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InvalidArguments(f"{command[0]} can't be started: {error.strerror}") from None


def _release_cores() -> None:
    """Under OMP_PROC_BIND, importing torch tied us to one core, which the command would inherit."""
    openmp, cores = ctypes.CDLL(None), set[int]()
    for place in range(getattr(openmp, "omp_get_num_places", int)()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cores.update(ids)
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
