"""Running a function inside a block, even when its body runs later, as a generator's does."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from attention_dispatch.scope.state import Choice, state

Function = TypeVar("Function", bound=Callable[..., Any])
MakeBlock = Callable[[], AbstractContextManager[Any]]


def decorate(function: Function, make_block: MakeBlock) -> Function:
    """`function`, with a new block round each call."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with make_block():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with make_block():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        steps, turns = function(*args, **kwargs), _Turns(make_block)
        resume, received = steps.send, None
        while True:
            with turns.take():
                try:
                    item = resume(received)
                except StopIteration as stop:
                    return stop.value
            try:
                resume, received = steps.send, (yield item)
            except BaseException as error:
                resume, received = steps.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        steps, turns = function(*args, **kwargs), _Turns(make_block)
        resume, received = steps.asend, None
        while True:
            with turns.take():
                try:
                    item = await resume(received)
                except StopAsyncIteration:
                    return
            try:
                resume, received = steps.asend, (yield item)
            except BaseException as error:
                resume, received = steps.athrow, error

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    # A module's __dict__ is not copied.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    return cast(Function, functools.wraps(function, updated=updated)(wrapper))


class _Turns:
    """Holds the block while a generator runs, and not while its consumer does."""

    def __init__(self, make_block: MakeBlock) -> None:
        self.make_block = make_block
        self.suspended: Choice | None = None

    @contextmanager
    def take(self) -> Iterator[None]:
        with self.make_block():
            entered = state.block
            # The generator may have yielded inside a block of its own.
            state.block = self.suspended or entered
            try:
                yield
            finally:
                self.suspended, state.block = state.block, entered
