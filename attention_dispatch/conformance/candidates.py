"""Providers as `verify`, `bench` and `tune` take them: `triton`, or `fp8:qk=fp8,min_seq=0` with options."""

from collections.abc import Iterable
from typing import NamedTuple

from attention_dispatch import registry
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.registry import provider_name
from attention_dispatch.scope.chains import Step, resolve
from attention_dispatch.scope.settings import parse_options


class Candidate(NamedTuple):
    """`label` is what results call it, and parses to the same candidate."""

    label: str
    provider: str
    options: dict[str, str]

    @property
    def step(self) -> Step:
        """Raises for a wrong name or option, or a missing package."""
        return resolve(self.provider, self.options).steps[0]

    @property
    def lossy(self) -> bool:
        return registry.load(self.provider).lossy


def parse(texts: Iterable[str]) -> list[Candidate]:
    """Each candidate once. Names may also be joined by commas."""
    candidates = {}
    for text in texts:
        names, _, options_text = text.partition(":")
        try:
            options = parse_options(options_text)
        except ValueError as error:
            raise InvalidArguments(f"provider {text!r}: {error}") from error
        suffix = ",".join(f"{key}={value}" for key, value in options.items())
        for name in map(provider_name, filter(str.strip, names.split(","))):
            label = f"{name}:{suffix}" if suffix else name
            candidates[label] = Candidate(label, name, options)
    return list(candidates.values())


def unless_named(among: Iterable[str] | None = None, *, references: bool) -> list[Candidate]:
    """Each usable provider that downloads nothing."""
    usable = (one for one in map(registry.load, among or registry.names()) if one.problem is None)
    return parse(one.name for one in usable if not one.downloads and (references or not one.reference))
