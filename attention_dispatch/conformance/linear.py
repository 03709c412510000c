"""The conformance suite of `linear_attention`: every variant against the recurrence in float64."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attention_dispatch.conformance.linear_reference import recurrence
from attention_dispatch.conformance.outcomes import Wrong
from attention_dispatch.conformance.reference import relative_error
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.linear.dispatch import linear_attention, select
from attention_dispatch.linear.request import build_request
from attention_dispatch.scope.chains import resolve
from attention_dispatch.scope.recording import record

PREFIX = "linear:"

# The number of dimensions of `log_decay`, and the other arguments.
VARIANTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "plain": (0, ()),
    "retention": (1, ()),
    "simple-gla": (3, ()),
    "gla": (4, ()),
    "delta": (0, ("beta",)),
    "gated-delta": (3, ("beta",)),
    "channel-gated-delta": (4, ("beta",)),
    "comba": (3, ("low_rank",)),
    "rwkv7": (4, ("low_rank",)),
    "rwkv6": (4, ("bonus",)),
    "all-terms": (4, ("beta", "low_rank", "bonus")),
}
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}
_HEADS, _DIM = 2, 64

Shape = tuple[int, int, int, int]
Tensors = dict[str, torch.Tensor]


class Case(NamedTuple):
    """`offsets` packs documents. `cuts` runs the sequence in parts, through its state."""

    name: str
    variant: str
    length: int
    offsets: tuple[int, ...] | None = None
    cuts: tuple[int, ...] = ()
    grad: bool = True
    decay_rate: float = 0.05
    huge: bool = False
    needs_gpu: bool = False


CASES = [
    case
    for variant, (decay_dims, _) in VARIANTS.items()
    for case in (
        *(Case(f"linear-{variant}-{length}", variant, length) for length in (1, 63, 1000)),
        Case(f"linear-{variant}-two-parts", variant, 200, cuts=(77,)),
        Case(f"linear-{variant}-decode", variant, 103, cuts=(100, 101, 102), grad=False),
        Case(f"linear-{variant}-packed", variant, 200, offsets=(0, 1, 64, 64, 200)),
        Case(f"linear-{variant}-strong-decay", variant, 200, grad=False, decay_rate=20),
    )
    if decay_dims or not case.name.endswith("strong-decay")
]


def make_inputs(
    variant: str, shape: Shape, device: torch.device, dtype: torch.dtype, decay_rate: float
) -> Tensors:
    """Random inputs for `as_arguments`. Keys have length 1, or the delta rule would diverge."""
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = (torch.randn(shape, generator=generator, device=device) for _ in range(3))
    inputs = {"query": query.to(dtype), "key": F.normalize(key, dim=-1).to(dtype), "value": value.to(dtype)}
    decay_dims, extras = VARIANTS[variant]
    if decay_dims:
        sizes = shape[1:2] if decay_dims == 1 else shape[:decay_dims]
        inputs["log_decay"] = -2 * decay_rate * torch.rand(sizes, generator=generator, device=device)
    if "beta" in extras:
        inputs["beta"] = torch.rand(shape[:3], generator=generator, device=device).to(dtype)
    if "low_rank" in extras:  # As in RWKV-7: it erases along one direction, at a rate for each channel.
        direction = F.normalize(torch.randn(shape, generator=generator, device=device), dim=-1)
        rate = torch.rand(shape, generator=generator, device=device)
        inputs["a"], inputs["b"] = -direction.to(dtype), (direction * rate).to(dtype)
    if "bonus" in extras:
        inputs["bonus"] = torch.randn(shape[1], shape[3], generator=generator, device=device)
    return inputs


def as_arguments(inputs: Tensors) -> dict[str, Any]:
    """The inputs as `linear_attention` takes them, with `a` and `b` paired."""
    arguments: dict[str, Any] = dict(inputs)
    if "a" in arguments:
        arguments["low_rank"] = arguments.pop("a"), arguments.pop("b")
    return arguments


def check(provider: str, case: Case, device: torch.device) -> dict[str, float]:
    name = provider.removeprefix(PREFIX)
    resolve(name)  # Raises if its package is missing.
    with suppress(UnsupportedCall):
        return _check_in(torch.float32, name, case, device)
    return _check_in(torch.bfloat16, name, case, device)


def _check_in(dtype: torch.dtype, name: str, case: Case, device: torch.device) -> dict[str, float]:
    batch = 1 if case.offsets else 2
    inputs = make_inputs(case.variant, (batch, _HEADS, case.length, _DIM), device, dtype, case.decay_rate)
    sequences = len(case.offsets) - 1 if case.offsets else batch
    inputs["initial_state"] = _noise((sequences, _HEADS, _DIM, _DIM), seed=1).to(device)

    given = {label: x.clone().requires_grad_(case.grad) for label, x in inputs.items()}
    with record() as calls:
        actual = _with_gradients(*_attend(given, case, name), given)
    if name != "auto" and (others := {call.provider for call in calls} - {name}):
        raise Wrong(f"the call went to {', '.join(others)}")
    if changed := [label for label, x in inputs.items() if not torch.equal(x, given[label])]:
        raise Wrong(f"overwrote {', '.join(changed)}")
    if (actual["out"].dtype, actual["state"].dtype) != (dtype, torch.float32):
        raise Wrong(f"out is {actual['out'].dtype} and the state {actual['state'].dtype}")

    exact = {label: x.double().cpu().requires_grad_(case.grad) for label, x in inputs.items()}
    errors = {}
    for label, expected in _with_gradients(*_expected(exact, case), exact).items():
        result = actual.get(label)
        if result is None or result.shape != expected.shape:
            raise Wrong(f"{label} is missing, or is not {tuple(expected.shape)}")
        errors[label] = relative_error(result.cpu(), expected)
        if not errors[label] < _TOLERANCES[dtype]:
            raise Wrong(f"{label} has an error of {errors[label]:.2g}, over {_TOLERANCES[dtype]}")
    return errors


_SCALE = 0.3  # Not the default, so that dropping it shows.


def _attend(inputs: Tensors, case: Case, provider: str) -> tuple[torch.Tensor, torch.Tensor]:
    state, outputs = inputs["initial_state"], []
    cu_seqlens = torch.tensor(case.offsets, device=state.device) if case.offsets else None
    for start, end in itertools.pairwise((0, *case.cuts, case.length)):
        arguments = _between(inputs, start, end)
        arguments |= {"scale": _SCALE, "initial_state": state, "return_state": True, "cu_seqlens": cu_seqlens}
        _, declined, _ = select(build_request(**arguments), provider)
        if declined:
            raise UnsupportedCall(declined[0][1])
        out, state = linear_attention(**arguments, provider=provider)
        outputs.append(out)
    return torch.cat(outputs, 2), state


def _expected(inputs: Tensors, case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, states = [], []
    starts = inputs["initial_state"].split(1) if case.offsets else [inputs["initial_state"]]
    for state, (start, end) in zip(starts, itertools.pairwise(case.offsets or (0, case.length)), strict=True):
        if end > start:
            out, state = recurrence(**_between(inputs, start, end), initial_state=state, scale=_SCALE)
            outputs.append(out)
        states.append(state)
    return torch.cat(outputs, 2), torch.cat(states)


def _between(inputs: Tensors, start: int, end: int) -> dict[str, Any]:
    by_token = {name: x for name, x in inputs.items() if name != "initial_state"}
    return as_arguments({name: x if x.dim() < 3 else x[:, :, start:end] for name, x in by_token.items()})


def _with_gradients(out: torch.Tensor, state: torch.Tensor, inputs: Tensors) -> Tensors:
    if out.requires_grad:
        torch.add(*((x * _noise(x.shape, seed=2).to(x)).sum() for x in (out, state))).backward()
    gradients = {f"grad_{name}": x.grad for name, x in inputs.items() if x.grad is not None}
    return {"out": out.detach(), "state": state.detach(), **gradients}


def _noise(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """Normal values that every dtype holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
