"""Where the present choice is kept: per thread or task, then per process, then in the environment."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from attention_dispatch.errors import AttentionError
from attention_dispatch.scope.chains import Chain, resolve


class Choice(NamedTuple):
    """A `chain` of None stands for ATTN_PROVIDER. `outer` is the block that this one is nested in."""

    chain: Chain | None
    fallback: str
    checks: bool
    outer: "Choice | None" = None


# Takes a call's `Arguments` and its `Choice`, and returns what `attention_dispatch` should.
Interceptor = Callable[[Any, Choice], Any]

_block: ContextVar[Choice | None] = ContextVar("attention_dispatch.block", default=None)
_interceptor: ContextVar[Interceptor | None] = ContextVar("attention_dispatch.interceptor", default=None)
# Quicker than `state`'s properties, for eager code only.
read_block, read_interceptor = _block.get, _interceptor.get


class _State(ModuleType):
    """torch.compile can't trace a ContextVar, but it reads a module's attributes for real and guards on them.

    So this is a module. Its cached properties are also how a first, compiled call reads the environment.
    """

    dispatched = False
    # The number of `tune` and `audit` blocks that are open.
    measuring = 0
    # Whether a part of torch's own transformer has ever had a choice of its own. See `fast_path`.
    has_layer_choices = False
    # `auto` sets this, as only it can read a tuning file.
    load_tuning: Callable[[Path], Any]

    @property
    def block(self) -> Choice | None:
        return _block.get()

    @block.setter
    def block(self, choice: Choice | None) -> None:
        _block.set(choice)

    @property
    def interceptor(self) -> Interceptor | None:
        return _interceptor.get()

    @interceptor.setter
    def interceptor(self, interceptor: Interceptor | None) -> None:
        _interceptor.set(interceptor)

    @cached_property
    def settings(self) -> Any:
        from attention_dispatch.scope.settings import environment  # Late: pydantic is slow to import.

        return environment()

    @cached_property
    def default(self) -> Choice:
        """What holds outside every block. `set_default_provider` assigns to it."""
        return Choice(None, self.settings.fallback, self.settings.checks)

    @cached_property
    def environment_chain(self) -> Chain:
        try:
            return resolve(self.settings.provider, self.settings.options)
        except AttentionError as error:
            raise type(error)(f"from ATTN_PROVIDER and ATTN_OPTIONS: {error}") from None

    @cached_property
    def environment_names_provider(self) -> bool:
        return "provider" in self.settings.model_fields_set

    @cached_property
    def tuning(self) -> Any:
        """The table that `auto` asks before its rules, or None."""
        path = self.settings.tuning_file
        return None if path is None else self.load_tuning(path)


state = _State("attention_dispatch_state")
