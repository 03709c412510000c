"""The code blocks of a Markdown page. A `<!-- needs: a GPU -->` above one says why it can't run here."""

import ast
import re
from typing import NamedTuple

FENCE = re.compile(r"^(?:<!-- needs: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    needs: str
    language: str
    code: str
    line: int


def blocks(page, language=None):
    text = page.read_text(encoding="utf-8")
    found = [Block(*x.groups(""), text.count("\n", 0, x.start(3))) for x in FENCE.finditer(text)]
    return [block for block in found if language in (None, block.language)]


def run_python(page):
    """Of a block that can't run here, the imports from our package still must."""
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        tree = ast.parse("\n" * block.line + block.code, page)
        if block.needs:
            tree.body = [x for x in tree.body if re.match(r"from attention_dispatch\b", ast.unparse(x))]
        exec(compile(tree, page, "exec"), namespace)
