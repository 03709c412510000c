"""Choosing a provider for one module."""

import inspect
from typing import Any

import torch

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.blocks import attention_provider, note_choice_on


class _ScopedForward:
    """Stands in for a module's `forward`. Hooks would not do: torch.compile does not notice new ones."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.replaced = module.__dict__.get("forward")
        self.blocks: list[attention_provider] = []
        note_choice_on(module)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        note_choice_on(self.module)

    @property
    def __wrapped__(self) -> Any:
        """The forward proper. Libraries read its signature through this name."""
        return type(self.module).forward.__get__(self.module) if self.replaced is None else self.replaced

    @property
    def __code__(self) -> Any:
        """torch.export asks every forward for this."""
        return inspect.unwrap(self).__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.blocks:
            return self._forward(args, kwargs)
        with self.blocks[-1]._copy():
            return self._forward(args, kwargs)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)

    def replicate(self) -> torch.nn.Module:
        """nn.DataParallel copies the module's attributes, which would leave us running the original."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        forward = _ScopedForward(replica)
        forward.replaced, forward.blocks = self.replaced, self.blocks
        forward.attach()
        return replica

    def attach(self) -> None:
        self.module.__dict__.update(forward=self, _replicate_for_data_parallel=self.replicate)


def require_module(taker: str, module: object, part: str = "a part such as pipe.transformer") -> None:
    if not isinstance(module, torch.nn.Module):
        fault = f"{taker} takes a torch.nn.Module, not a {type(module).__name__}"
        raise InvalidArguments(f"{fault}; for a pipeline, pass {part}")


def has_own_choice(module: torch.nn.Module) -> bool:
    """Whether `apply_provider` or `apply_context_parallel` holds on this very module."""
    # Not by `forward`, which another library may have wrapped since.
    forward = getattr(vars(module).get("_replicate_for_data_parallel"), "__self__", None)
    has_provider = isinstance(forward, _ScopedForward) and bool(forward.blocks)
    return has_provider or "_context_parallel" in vars(module)


class ProviderHandle:
    """What `apply_provider` returns."""

    def __init__(self, forward: _ScopedForward, block: attention_provider) -> None:
        self._forward, self._block = forward, block

    def remove(self) -> None:
        """Undo that `apply_provider`. Safe to repeat."""
        forward = self._forward
        forward.blocks = [block for block in forward.blocks if block is not self._block]
        # If another library has since wrapped ours, ours stays in place and does nothing.
        if not forward.blocks and forward.module.__dict__.get("forward") is forward:
            del forward.module.forward, forward.module._replicate_for_data_parallel
            if forward.replaced is not None:
                forward.module.forward = forward.replaced


def apply_provider(
    module: torch.nn.Module,
    provider: str,
    *,
    fallback: str | None = None,
    checks: bool | None = None,
    **options: Any,
) -> ProviderHandle:
    """Run this module's forward under `provider`, as if inside `attention_provider`. The latest call wins.

    The module still copies, pickles and compiles. The result's `remove()` undoes it.
    """
    require_module("apply_provider", module)
    if type(module).forward is torch.nn.Module.forward and "forward" not in module.__dict__:
        raise InvalidArguments(f"a {type(module).__name__} has no forward; apply the provider to each child")
    block = attention_provider(provider, fallback=fallback, checks=checks, **options)
    block._choice()  # A mistake is reported here, not in the middle of a forward pass.
    forward = module.__dict__.get("forward")
    if not isinstance(forward, _ScopedForward):
        forward = _ScopedForward(module)
        forward.attach()
    forward.blocks.append(block)
    return ProviderHandle(forward, block)
