"""Checks a puzzle's results against float64, and its reads and writes against the puzzle's budget."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from attention_dispatch.conformance import verify
from IPython.display import Image, display

import solutions
from memory import Access, Memory
from pictures import traffic_png

BLOCK = 8
TOLERANCE = 1e-4


class Unsolved(AssertionError):
    def _render_traceback_(self) -> list[str]:  # IPython shows this instead of the checker's own frames.
        return [f"Not yet: {self}"]


class Case(NamedTuple):
    """`budget` is the most rows that may be read from each input."""

    about: str
    inputs: dict[str, torch.Tensor]
    expected: dict[str, torch.Tensor]
    budget: dict[str, int]
    settings: dict[str, float]


def check(kernel: Callable[..., None]) -> None:
    """Draws the kernel's reads and writes under the goal's, and raises `Unsolved` unless it is right."""
    cases = _CASES[kernel.__name__]()
    shown = cases[0]
    goal, yours = (_run(one, shown)[1] for one in (getattr(solutions, kernel.__name__), kernel))
    lengths = {name: x.shape[-2] for name, x in (shown.inputs | shown.expected).items()}
    display(Image(traffic_png({"goal": goal, "yours": yours} if yours else {"goal": goal}, lengths, BLOCK)))
    for case in cases:
        if fault := _fault(case, *_run(kernel, case)):
            raise Unsolved(f"{fault} ({case.about})")
    print(f"Solved: {kernel.__name__}")


def check_provider(name: str) -> None:
    """Runs `verify`. Declining everything would pass that, so the calls of the puzzles must be served."""
    for outcome in verify(name, cases=["plain", "causal", "gqa", "lse"], device="cpu").outcomes:
        if outcome.status != "right":
            raise Unsolved(f"the case {outcome.case!r} is {outcome.status}: {outcome.reason}")
    report = verify(name, device="cpu")
    print(report)
    if not report.passed:
        raise Unsolved("some results are wrong; decline what you can't honour")
    print(f"Solved: {name}")


def _run(kernel: Callable[..., None], case: Case) -> tuple[dict[str, torch.Tensor], list[Access]]:
    log: list[Access] = []
    outputs = {name: torch.full(x.shape, math.nan) for name, x in case.expected.items()}
    memory = {name: Memory(x.clone(), name, log) for name, x in case.inputs.items()}
    kernel(
        **memory, **{name: Memory(x, name, log) for name, x in outputs.items()}, **case.settings, block=BLOCK
    )
    return outputs, log


def _fault(case: Case, outputs: dict[str, torch.Tensor], log: list[Access]) -> str | None:
    for access in log:
        if access.stop - access.start > BLOCK:
            return f"{access.stop - access.start} rows of {access.name} moved at once, but {BLOCK} fit"
        if access.is_write != (access.name in outputs):
            return f"{access.name} may only be {'read' if access.is_write else 'written'}"
    moved = {name: sum(a.stop - a.start for a in log if a.name == name) for name in case.inputs | outputs}
    for name, expected in case.expected.items():
        if moved[name] != expected.shape[-2]:
            return f"{moved[name]} rows of {name} were written; write each of its {expected.shape[-2]} once"
        if outputs[name].isnan().any():
            return f"{name} holds NaN; look for inf / inf, 0 / 0 and inf - inf"
        if not torch.allclose(outputs[name].double(), expected, rtol=TOLERANCE, atol=TOLERANCE):
            return f"{name} is off by up to {(outputs[name] - expected).nan_to_num(0).abs().max():.2g}"
    for name, most in case.budget.items():
        if moved[name] > most:
            return f"the result is right, but {moved[name]} rows of {name} were read where {most} will do"
    return None


def _random(*shape: int, seed: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _softmax_cases(passes: int) -> list[Case]:
    x = _random(29, 1, seed=0)
    inputs = {
        "ordinary scores": x,
        "scores near 1000": x + 1000,
        "scores near -1000": x - 1000,
        "one late score of 500": x.index_fill(0, torch.tensor(20), 500),
        "rising scores": x.sort(0).values * 3,
    }
    return [
        Case(about, {"x": x}, {"out": x.double().softmax(0)}, {"x": passes * len(x)}, {})
        for about, x in inputs.items()
    ]


def _attention(q, k, v, scale: float, causal: bool = False) -> dict[str, torch.Tensor]:
    scores = q.double() @ k.double().mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return {"out": scores.softmax(-1) @ v.double(), "lse": scores.logsumexp(-1, keepdim=True)}


def _attention_cases(causal: bool) -> list[Case]:
    cases = []
    for heads, q_len, k_len, scale in (
        ((), 29, 29, 0.3),
        ((), 29, 29, 12),
        ((2, 3), 11, 30, 1),
        ((), 30, 11, 1),
    ):
        q, k, v = (_random(*heads, n, 4, seed=seed) for seed, n in enumerate((q_len, k_len, k_len)))
        keys = sum(min(i + BLOCK, k_len) if causal else k_len for i in range(0, q_len, BLOCK))
        about = f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and scale is {scale}"
        expected, budget = _attention(q, k, v, scale, causal), {"q": q_len, "k": keys, "v": keys}
        cases.append(Case(about, {"q": q, "k": k, "v": v}, expected, budget, {"scale": scale}))
    return cases


def _merge_cases() -> list[Case]:
    q, k, v = (_random(2, 29, 4, seed=seed) for seed in range(3))
    nothing = {"out": torch.zeros(2, 29, 4).double(), "lse": torch.full((2, 29, 1), -math.inf).double()}
    whole = _attention(q, k, v, 1)
    triples = {
        f"scale {scale}": [_attention(q, k[:, keys], v[:, keys], scale) for keys in _PARTS]
        for scale in (1, 20)
    }
    triples |= {"a saw no key": [nothing, whole, whole], "neither part saw a key": [nothing] * 3}
    cases = []
    for about, (a, b, both) in triples.items():
        inputs = {
            f"{name}_{side}": x.float() for side, part in (("a", a), ("b", b)) for name, x in part.items()
        }
        cases.append(Case(about, inputs, both, dict.fromkeys(inputs, 29), {}))
    return cases


_PARTS = (slice(10), slice(10, None), slice(None))
_CASES = {
    "stable_softmax": lambda: _softmax_cases(passes=3),
    "running_softmax": lambda: _softmax_cases(passes=2),
    "tiled_attention": lambda: _attention_cases(causal=False),
    "causal_attention": lambda: _attention_cases(causal=True),
    "merge": _merge_cases,
}
