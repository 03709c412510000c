"""What a drop-in says of a name or an argument that it lacks."""

import dis
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from attention_dispatch.errors import UnsupportedCall

_IMPORT_FROM = dis.opmap["IMPORT_FROM"]


def missing_names(library: str, **reasons: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that stands in for `library`. `reasons` are for particular names.

    `from ... import` would replace an AttributeError's message, while `hasattr`, inspect, pickle and Dynamo
    expect no other error. No class can be both, so the caller's instruction decides.
    """

    def __getattr__(name: str) -> NoReturn:
        reason = reasons.get(name, "it has only that library's attention functions")
        message = (
            f"attention-dispatch's drop-in for {library} has no {name!r}: {reason}; "
            f"to use it, install the real {library.partition('.')[0]} and leave that out of `replace`"
        )
        caller = sys._getframe(1)
        if caller.f_code.co_code[caller.f_lasti] == _IMPORT_FROM:
            raise ImportError(message, name=library)
        raise AttributeError(message)

    return __getattr__


def refuse(argument: str, fix: str) -> NoReturn:
    raise UnsupportedCall(f"attention-dispatch's drop-in can't honour {argument}; {fix}")
