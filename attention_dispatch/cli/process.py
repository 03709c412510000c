"""What each Python process under `run`, `tune` or `audit` does once it has imported torch."""

import importlib
import itertools
import json
import os
import sys
from contextlib import ExitStack
from typing import Any

from attention_dispatch import install, reporting
from attention_dispatch.errors import AttentionError
from attention_dispatch.scope.recording import observing

_measuring = ExitStack()


def start() -> None:
    install(replace=os.environ.get("ATTN_REPLACE"))
    if inbox := os.environ.get("_ATTN_RUN_REPORT", "").rpartition(":")[2]:
        reporting.report_at_exit(inbox)
    if job := _own_job():
        command = importlib.import_module(f"attention_dispatch.cli.{job['command']}")
        _measuring.enter_context(command.measuring(**job["options"]))
        if job["max_calls"]:
            seen = itertools.count(1)

            def stop_when_enough(*_: object) -> None:
                if next(seen) >= job["max_calls"]:
                    sys.exit()

            _measuring.enter_context(observing(stop_when_enough))


def finish() -> int:
    """Ends the measuring, after a script that went well. It gives the exit status."""
    try:
        _measuring.close()
    except (AttentionError, OSError) as error:
        print(f"attention-dispatch {_own_job()['command']}: error: {error}", file=sys.stderr)
        return 2
    return 0


def _own_job() -> dict[str, Any]:
    """The script's children inherit the variable, and only dispatch."""
    job = json.loads(os.environ.get("_ATTN_RUN_MEASURE", "{}"))
    return job if job.get("pid") == os.getpid() else {}
