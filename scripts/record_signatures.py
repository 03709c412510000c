"""Reads a library's signatures from its source, for the stand-ins in tests/backends/ to be called through.

    python scripts/record_signatures.py KEY 'ORIGIN' SOURCE.py FUNCTION [Class.method ...]

ORIGIN names the release or commit. The library is parsed and never imported, so it need not be built.
"""

import argparse
import ast
import json
from pathlib import Path

from attention_dispatch.utils.files import write_atomically

RECORD = Path(__file__).resolve().parents[1] / "tests/backends/stand_ins/signatures.json"


def parameters(source: str, name: str) -> str:
    """The text between a function's brackets, less annotations."""
    node = ast.parse(source)
    for part in name.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == part][-1]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(node.args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("key")
    parser.add_argument("origin")
    parser.add_argument("source", type=Path)
    parser.add_argument("functions", nargs="+")
    args = parser.parse_args()
    record = json.loads(RECORD.read_text())
    found = {name: parameters(args.source.read_text(), name) for name in args.functions}
    record[args.key] = {"origin": args.origin, **found}
    write_atomically(RECORD, json.dumps(record, indent=1, sort_keys=True) + "\n")
