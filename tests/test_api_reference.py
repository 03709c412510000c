"""docs/api.md shows each name of "What is public" in docs/architecture.md, and each has a docstring."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap

import attention_dispatch
from attention_dispatch import conformance, drop_in, masks, parallel, plotting
from attention_dispatch.linear.request import LinearRequest, LinearResult
from attention_dispatch.request import Adapter, Request, Result
from tests.paths import ROOT

DROP_INS = ("flash_attn", "flash_attn_interface", "xformers", "sageattention")


def members(module):
    """The functions and classes that the reference shows for a module."""
    own = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    values = [getattr(module, name) for name in getattr(module, "__all__", own)]
    # By its own type: on Python 3.10, an alias such as `tuple[int]` passes `isinstance` as a class.
    return {value for value in values if inspect.isfunction(value) or issubclass(type(value), type)}


def public():
    prefix = f"{drop_in.__name__}."
    found = [module.name for module in pkgutil.walk_packages(drop_in.__path__, prefix)]
    drop_ins = [importlib.import_module(x) for x in found if x.removeprefix(prefix).split(".")[0] in DROP_INS]
    modules = [attention_dispatch, masks, parallel, plotting, conformance, *drop_ins]
    return {Request, Result, Adapter, LinearRequest, LinearResult}.union(*map(members, modules))


def names(values):
    return sorted(f"{value.__module__}.{value.__qualname__}" for value in values)


def test_every_public_name_is_in_the_reference():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)$", page, re.M)]
    shown = set().union(*(members(x) if inspect.ismodule(x) else {x} for x in listed))
    assert names(public() - shown) == []


def test_every_public_name_has_a_docstring():
    def has_docstring(value):  # From the source, since a dataclass or an enum makes one up.
        return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])

    assert names(value for value in {*public(), masks.Mask.to_dense} if not has_docstring(value)) == []
