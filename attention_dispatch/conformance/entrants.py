"""Providers as `verify` and `bench` take them: `triton`, or `fp8:qk=fp8,min_seq=0` with options."""

from collections.abc import Iterable
from typing import NamedTuple

from attention_dispatch import registry
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.registry import provider_name
from attention_dispatch.scope.settings import parse_options

PLAIN_PYTORCH = ("native_math", "fp8_emulated")


class Entrant(NamedTuple):
    """`label` is what results call it, and parses to the same entrant."""

    label: str
    provider: str
    options: dict[str, str]


def parse(texts: Iterable[str]) -> list[Entrant]:
    """Each entrant once. Names may also be joined by commas."""
    entrants = {}
    for text in texts:
        names, _, options_text = text.partition(":")
        try:
            options = parse_options(options_text)
        except ValueError as error:
            raise InvalidArguments(f"provider {text!r}: {error}") from error
        suffix = ",".join(f"{key}={value}" for key, value in options.items())
        for name in map(provider_name, filter(str.strip, names.split(","))):
            label = f"{name}:{suffix}" if suffix else name
            entrants[label] = Entrant(label, name, options)
    return list(entrants.values())


def downloads(name: str) -> bool:
    """Whether running it may download a kernel, which only a user who names it has agreed to."""
    return getattr(registry.load(name).adapter, "DOWNLOADS", False)
