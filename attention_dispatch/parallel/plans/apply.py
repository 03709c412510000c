"""`apply_context_parallel`: context parallelism for a model whose code knows nothing of it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch.compat.torch_names import disable_dynamo
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.parallel.attention.context import (
    SM_MARGIN,
    ContextParallel,
    Sharding,
    context_parallel,
)
from attention_dispatch.parallel.plans.entries import Inputs, ModulePlan, Plan, uncompiled_frame
from attention_dispatch.parallel.plans.model_plans import plan_for
from attention_dispatch.scope.blocks import is_routed, note_choice_on
from attention_dispatch.scope.modules import require_module
from attention_dispatch.scope.state import state
from attention_dispatch.utils.text import suggest

# Levels that torch's wrappers add to a module's name.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


def apply_context_parallel(
    module: torch.nn.Module,
    mesh: DeviceMesh,
    plan: Plan | None = None,
    *,
    strategy: str = "auto",
    layout: str = "contiguous",
    gather_logits: bool = True,
    sm_margin: int = SM_MARGIN,
) -> "ContextParallelHandle":
    """Runs the module's forward under `context_parallel`, splitting and gathering as `plan` says.

    Every rank calls the module with the same, whole inputs. Its SDPA calls must be routed, by `install()`. A
    mistaken plan raises before anything is changed, and the result's `remove()` undoes the rest.

    Args:
        plan: Maps submodule names (`""` for the module itself, `*` for any child) to `{ParamId: CPInput}`, a
            `CPOutput`, a `CPAttention`, or a list of those. A bare name or position will do for a `ParamId`.
            Without a plan, it is found by the module's class.
        gather_logits: For a causal LM's own plan. If False, each rank makes and returns only its slice of the
            logits, which saves most of their memory. The loss is still that of the whole sequence.
    """
    require_module("apply_context_parallel", module, "pipe.transformer")
    context = context_parallel(mesh, strategy=strategy, layout=layout, sm_margin=sm_margin)
    module = getattr(module, "_orig_mod", module)
    if any("_context_parallel" in vars(each) for each in module.modules()):
        raise InvalidArguments("this module is already context parallel; call remove() on the earlier handle")
    if plan is None:
        module, plan = plan_for(module, gather_logits)
    elif not gather_logits:
        raise InvalidArguments(
            "gather_logits is for the plan that we ship; leave the CPOutput out of your own"
        )

    if not isinstance(plan, Mapping):
        raise InvalidArguments(f"plan is a {type(plan).__name__}; pass a dict from module names to entries")

    # A wrapper comes before what it wraps, so the module proper is the one that is kept.
    named = {_unwrapped(name): each for name, each in module.named_modules()}
    entries: dict[str, list[Any]] = {"": []}
    for pattern, entry in plan.items():
        matches = [name for name in named if _matches(name, pattern)]
        if not matches:
            raise InvalidArguments(
                f"the plan names {pattern!r}, which is no submodule; {suggest(pattern, named)}"
            )
        for name in matches:
            entries.setdefault(name, []).append(entry)
    # Every entry is checked before any module is changed.
    plans = {name: ModulePlan(name, named[name], own) for name, own in entries.items()}
    forwards = [
        (_MarkedForward if name and own.only_marks else _PlannedForward)(
            named[name], own, context, name == ""
        )
        for name, own in plans.items()
    ]
    return ContextParallelHandle(forwards)


class ContextParallelHandle:
    """What `apply_context_parallel` returns."""

    def __init__(self, forwards: list["_PlannedForward"]) -> None:
        self._forwards = forwards

    def remove(self) -> None:
        """Undo that `apply_context_parallel`. Safe to repeat."""
        while self._forwards:
            self._forwards.pop().remove()


class _PlannedForward:
    """Stands in for a module's `forward`. Unlike a pair of hooks, it leaves its block on any exception."""

    def __init__(
        self, module: torch.nn.Module, plan: ModulePlan, context: ContextParallel, is_root: bool
    ) -> None:
        self.module, self.plan, self.context, self.is_root = module, plan, context, is_root
        self.replaced = vars(module).get("forward")
        self.traceable = self.__wrapped__  # Dynamo can't look into a class that is allowed in its graphs.
        self.removed = False
        vars(module).update(forward=self, _context_parallel=True)
        note_choice_on(module)

    @property
    def __wrapped__(self) -> Any:
        """The forward proper. Libraries read its signature through this name."""
        return type(self.module).forward.__get__(self.module) if self.replaced is None else self.replaced

    @uncompiled_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_root and not self.removed:
            with self.context:
                output = self.plan.run(self.context, self.__wrapped__, args, kwargs)
                _require_attention(self.plan.name)
            return output
        sharding = state.interceptor
        if self.removed or not (isinstance(sharding, Sharding) and sharding.context is self.context):
            return self.__wrapped__(*args, **kwargs)  # A part called by itself has whole inputs.
        return self.plan.run(self.context, self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        self.removed = True  # If another library has since wrapped ours, ours stays and does nothing.
        own = vars(self.module)
        del own["_context_parallel"]
        if own.get("forward") is self:
            del own["forward"]
            if self.replaced is not None:
                own["forward"] = self.replaced


class _MarkedForward(_PlannedForward):
    """It splits and gathers nothing, so the layer round it can compile as one graph."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.traceable if torch.compiler.is_dynamo_compiling() else self.__wrapped__
        sharding, mark = state.interceptor, self.plan.mark
        if (
            self.removed
            or mark is None
            or not (isinstance(sharding, Sharding) and sharding.context is self.context)
        ):
            return forward(*args, **kwargs)
        with self.plan.measured(mark, Inputs(self.plan.positions, args, kwargs)):
            return forward(*args, **kwargs)


@disable_dynamo
def _require_attention(name: str) -> None:
    sharding: Any = state.interceptor
    if not sharding.tally.calls:
        fix = "set the model to use SDPA" if is_routed() else "call attention_dispatch.install() first"
        raise AttentionError(
            f"no attention call of {name} reached the dispatcher, so each rank saw only its own slice; {fix}"
        )


def _unwrapped(name: str) -> str:
    return ".".join(level for level in name.split(".") if level not in _WRAPPED)


def _matches(name: str, pattern: str) -> bool:
    levels, wanted = name.split("."), pattern.split(".")
    same_depth = bool(name) == bool(pattern) and len(levels) == len(wanted)
    return same_depth and all(map(fnmatchcase, levels, wanted))
