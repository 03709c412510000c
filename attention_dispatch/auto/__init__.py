"""What runs when nobody chose: the rules, torch's faults, and the tuning table."""

from pathlib import Path
from typing import Any

from attention_dispatch.scope.state import state


def _load_tuning(path: Path) -> Any:
    from attention_dispatch.auto.table import load  # Late: pydantic is slow to import.

    return load(path)


state.load_tuning = _load_tuning
