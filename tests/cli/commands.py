"""The command in a process of its own, since `run`, `tune` and `audit` hand theirs over to the script."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.paths import ROOT

COMMAND = [sys.executable, "-m", "attention_dispatch"]


def environment(path=(), **variables):
    search = os.pathsep.join(filter(None, [*map(str, path), str(ROOT), os.environ.get("PYTHONPATH")]))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PYTHONPATH": search, "PATH": programs, "OMP_NUM_THREADS": "1", **variables}


def command(*words, status=0, cwd=None, path=(), **variables):
    done = subprocess.run(
        [*COMMAND, *map(str, words)],
        cwd=cwd,
        env=environment(path, **variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stderr
    return done


def rows_of(listing):
    header, *rows = (re.split(r"  +", line) for line in listing.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows if len(row) == len(header)]


def reports(text):
    """The heading and rows of each report."""
    found = re.findall(r"^attention-dispatch, (.*)\n(calls .*\n(?:\d+  .*\n)+)", text, re.M)
    return [(heading, rows_of(listing)) for heading, listing in found]
