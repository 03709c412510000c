"""Running something at the end of the backward pass that is under way."""

from collections.abc import Callable

from attention_dispatch.compat.probing import probe

after_backward: Callable[[Callable[[], None]], None] = probe(
    "torch.autograd:Variable._execution_engine.queue_callback",
    lambda callback: callback(),
    "the context ranks wait for each other before each call's backward",
)
