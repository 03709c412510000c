"""The entries of a plan, and what they do round a module's forward."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attention_dispatch.compat.torch_names import disable_dynamo
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.parallel.attention.context import ContextParallel
from attention_dispatch.parallel.attention.marks import CPAttention, ParamId

# Module names, which may hold "*" for one level, to an entry or a list of entries.
Plan = Mapping[str, Any]

# Every planned module shares these functions, so torch.compile would soon reach its limit of recompiles.
# What they call, the model's own code, is still compiled.
uncompiled_frame = disable_dynamo(recursive=False)


@dataclass(frozen=True)
class CPInput:
    """Splits a tensor, or each tensor of a tuple or list, along `split_dim`. None is left alone.

    With `split_output`, the `ParamId` names one of the module's outputs rather than an argument.
    """

    split_dim: int
    expected_dims: int | None = None
    split_output: bool = False

    def applied(self, context: ContextParallel, tensor: torch.Tensor, where: str) -> torch.Tensor:
        _check_dims(tensor, self.split_dim, self.expected_dims, where)
        return context.split(tensor, self.split_dim)


@dataclass(frozen=True)
class CPOutput:
    """Gathers an output along `gather_dim`, so that every rank has it whole.

    In a list, each stands for the module's next output, and None passes one over.
    """

    gather_dim: int
    expected_dims: int | None = None

    def applied(self, context: ContextParallel, tensor: torch.Tensor, where: str) -> torch.Tensor:
        _check_dims(tensor, self.gather_dim, self.expected_dims, where)
        return context.gather(tensor, self.gather_dim)


class Inputs:
    """The arguments of one call to a forward, to read and replace by `ParamId`."""

    def __init__(self, positions: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.positions, self.args, self.kwargs = positions, list(args), kwargs

    def get(self, param: ParamId | str) -> Any:
        holder, key = self._find(param)
        return holder.get(key) if holder is self.kwargs else holder[key]

    def set(self, param: ParamId | str, value: Any) -> None:
        holder, key = self._find(param)
        holder[key] = value

    def _find(self, param: ParamId | str) -> tuple[Any, Any]:
        name, index = (param, None) if isinstance(param, str) else (param.name, param.index)
        if name in self.positions:
            index = self.positions.index(name)
        elif name is None and index is not None and index < len(self.positions):
            name = self.positions[index]
        if name not in self.kwargs and index is not None and index < len(self.args):
            return self.args, index
        return self.kwargs, name


class Around:
    """An entry of the plans that we ship, for what splitting and gathering can't say."""

    def __call__(self, context: ContextParallel, inputs: Inputs, proceed: Callable[[], Any]) -> Any:
        raise NotImplementedError


class ModulePlan:
    """One module's entries, checked against its forward."""

    def __init__(self, name: str, module: torch.nn.Module, entries: list[Any]) -> None:
        self.name = name or type(module).__name__
        if type(module).forward is torch.nn.Module.forward and "forward" not in vars(module):
            raise InvalidArguments(
                f"the plan names {name!r}, which has no forward; name its children: '{name}.*'"
            )
        parameters = inspect.signature(module.forward).parameters.values()
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.positions = [p.name for p in parameters if p.kind in positional]
        self.inputs: list[tuple[ParamId, CPInput]] = []
        self.outputs: list[tuple[ParamId, CPInput | CPOutput]] = []
        self.mark: CPAttention | None = None
        self.around: Around | None = None
        for entry in entries:
            self._add(entry)

        mark = self.mark or CPAttention()
        lengths = [mark.whole_prefix, mark.split_prefix]
        kinds = {p.kind for p in parameters}
        names = [p.name for p in parameters]
        for param in [param for param, _ in self.inputs] + [x for x in lengths if isinstance(x, ParamId)]:
            if param.name is not None:
                known = param.name in names or inspect.Parameter.VAR_KEYWORD in kinds
            else:
                known = param.index in range(len(self.positions)) or inspect.Parameter.VAR_POSITIONAL in kinds
            if not known:
                raise InvalidArguments(
                    f"{self.name} has no argument {param}; its arguments are {', '.join(names)}"
                )

    @property
    def only_marks(self) -> bool:
        return self.mark is not None and not (self.inputs or self.outputs or self.around)

    def _add(self, entry: Any) -> None:
        position = 0
        for item in entry if isinstance(entry, list | tuple) else [entry]:
            if isinstance(item, CPOutput) or item is None:
                self.outputs += [] if item is None else [(ParamId(index=position), item)]
                position += 1
            elif isinstance(item, CPAttention):
                self.mark = item
            elif isinstance(item, Around):
                self.around = item
            elif isinstance(item, Mapping) and all(isinstance(x, CPInput | CPOutput) for x in item.values()):
                for key, action in item.items():
                    is_input = isinstance(action, CPInput) and not action.split_output
                    (self.inputs if is_input else self.outputs).append((_param_id(key), action))
            else:
                raise InvalidArguments(
                    f"the plan gives {self.name} {item!r}; give it {{ParamId: CPInput}}, a CPOutput, "
                    "a CPAttention, or a list of those"
                )

    @uncompiled_frame
    def run(self, context: ContextParallel, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = Inputs(self.positions, args, kwargs)
        proceed = partial(self._proceed, context, forward, inputs)
        return proceed() if self.around is None else self.around(context, inputs, proceed)

    @uncompiled_frame
    def _proceed(self, context: ContextParallel, forward: Callable[..., Any], inputs: Inputs) -> Any:
        self._split_inputs(context, inputs)
        with nullcontext() if self.mark is None else self._measured_eagerly(self.mark, inputs):
            output = forward(*inputs.args, **inputs.kwargs)
        for param, action in self.outputs:
            output = self._changed(output, param, action, context)
        return output

    @disable_dynamo
    def _split_inputs(self, context: ContextParallel, inputs: Inputs) -> None:
        for param, split in self.inputs:
            if (value := inputs.get(param)) is not None:
                inputs.set(param, self._each(value, split, context, f"argument {_label(param)}"))

    def measured(self, mark: CPAttention, inputs: Inputs) -> CPAttention:
        def measure(size: int | ParamId) -> int:
            if not isinstance(size, ParamId):
                return size
            tensor = inputs.get(size)
            return 0 if tensor is None else tensor.shape[1]

        whole_prefix, split_prefix = measure(mark.whole_prefix), measure(mark.split_prefix)
        return CPAttention(whole=mark.whole, whole_prefix=whole_prefix, split_prefix=split_prefix)

    _measured_eagerly = disable_dynamo(measured)

    def _each(self, value: Any, action: CPInput | CPOutput, context: ContextParallel, what: str) -> Any:
        if isinstance(value, torch.Tensor):
            return action.applied(context, value, f"{what} of {self.name}")
        if isinstance(value, list | tuple):
            return _rebuilt(value, [self._each(item, action, context, what) for item in value])
        if value is not None:
            raise InvalidArguments(
                f"{what} of {self.name} is a {type(value).__name__}; name a tensor in the plan"
            )
        return None

    @disable_dynamo
    def _changed(
        self, output: Any, param: ParamId, action: CPInput | CPOutput, context: ContextParallel
    ) -> Any:
        what = f"output {_label(param)}"
        if isinstance(output, torch.Tensor) and param.index == 0:
            return self._each(output, action, context, what)
        if isinstance(output, MutableMapping):  # The output classes of transformers and diffusers too.
            keys: dict[int | None, Any] = dict(enumerate(output))
            key = param.name if param.name in output else keys.get(param.index)
            if key is not None:
                output = copy.copy(output)
                output[key] = self._each(output[key], action, context, what)
                return output
        elif isinstance(output, list | tuple):
            fields = getattr(output, "_fields", ())
            index = fields.index(param.name) if param.name in fields else param.index
            if index is not None and 0 <= index < len(output):
                items = list(output)
                items[index] = self._each(items[index], action, context, what)
                return _rebuilt(output, items)
        raise InvalidArguments(
            f"{self.name} returned a {type(output).__name__} with no {what}; correct the plan"
        )


def _param_id(key: Any) -> ParamId:
    if isinstance(key, ParamId):
        return key
    return ParamId(index=key) if type(key) is int else ParamId(key)


def _label(param: ParamId) -> str:
    return str(param.index if param.name is None else param.name)


def _rebuilt(like: Any, items: list[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _check_dims(tensor: torch.Tensor, dim: int, expected_dims: int | None, where: str) -> None:
    is_expected = expected_dims in (None, tensor.dim())
    if not is_expected or not -tensor.dim() <= dim < tensor.dim():
        wanted = f"a dimension {dim}" if is_expected else f"{expected_dims} dimensions"
        raise InvalidArguments(
            f"{where} is {tuple(tensor.shape)}, but the plan expects {wanted}; correct one of them"
        )
