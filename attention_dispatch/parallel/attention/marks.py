"""How a call's sequence differs from one slice a rank."""

from dataclasses import dataclass
from typing import Any, Literal

from attention_dispatch.compat.tracing import assign
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.state import state


@dataclass(frozen=True)
class ParamId:
    """An argument of a module's `forward`, by name, position or both; or an output, by key or position."""

    name: str | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None) or (self.name is None and self.index is None):
            raise InvalidArguments(
                f"{self} names nothing; write ParamId('hidden_states') or ParamId(index=0)"
            )


@dataclass(frozen=True, kw_only=True)
class CPAttention:
    """Says what the attention calls of a `with` block, or of a plan's module, are given.

    Outside context parallelism it does nothing. In a plan, a length may be the `ParamId` of an argument, and
    is then the size of that argument's second dimension.

    Args:
        whole: `"keys"` if every rank holds all keys and values, as in cross-attention to text. `"all"` if
            nothing is split, so that the call is an ordinary one.
        whole_prefix: The tensors start with this many tokens that every rank holds, and gets the result of.
        split_prefix: The tensors start with this many tokens of a prefix that is itself split, in rank order.
    """

    whole: Literal["keys", "all"] | None = None
    whole_prefix: int | ParamId = 0
    split_prefix: int | ParamId = 0

    def __post_init__(self) -> None:
        if isinstance(self.whole, str):
            object.__setattr__(self, "whole", self.whole.strip().lower())
        if self.whole not in ("keys", "all", None):
            raise InvalidArguments(f"whole={self.whole!r} has no meaning; pass 'keys', 'all' or None")
        for name in ("whole_prefix", "split_prefix"):
            size = getattr(self, name)
            if not isinstance(size, ParamId) and (type(size) is not int or size < 0):
                raise InvalidArguments(f"{name}={size!r} is not a length; pass the number of tokens")
        if self.whole_prefix and self.split_prefix:
            raise InvalidArguments(
                "a prefix is whole or split; pass only one of whole_prefix and split_prefix"
            )

    @property
    def prefixes(self) -> tuple[int, int]:
        """The whole and the split one's length, once a plan has measured them."""
        assert isinstance(self.whole_prefix, int) and isinstance(self.split_prefix, int)
        return self.whole_prefix, self.split_prefix

    def __enter__(self) -> None:
        if isinstance(self.whole_prefix, ParamId) or isinstance(self.split_prefix, ParamId):
            raise InvalidArguments("a ParamId has a meaning only in a plan; pass the prefix's length")
        sharding: Any = state.interceptor
        if hasattr(sharding, "mark"):
            assign(state, "interceptor", type(sharding)(sharding.context, sharding, self, sharding.tally))

    def __exit__(self, *_: object) -> None:
        sharding: Any = state.interceptor
        if hasattr(sharding, "mark"):
            assign(state, "interceptor", sharding.outer)
