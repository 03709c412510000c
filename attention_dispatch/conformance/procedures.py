"""The ways to run a case. Most make one call; the others check what one comparison can't show."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from attention_dispatch.conformance import reference
from attention_dispatch.conformance.comparison import Subject
from attention_dispatch.conformance.outcomes import Wrong

# Standard deviations. A fair generator strays this far once in 500 million tries.
_SIGMAS = 6


def once(subject: Subject, device: torch.device) -> dict[str, float]:
    return subject.compare(subject.case.build(device))


def dropout(subject: Subject, device: torch.device) -> dict[str, float]:
    """Reads the dropped weights off the output, tests their pattern, and gives it to the reference."""
    call = subject.case.build(device)
    p = call.arguments["dropout_p"]
    before, out, lse = subject.start(call)
    kept = out.detach() != 0
    kept_again = subject.attend(call)[0].detach() != 0
    visible = torch.ones_like(kept).tril() if call.causal else torch.ones_like(kept)

    _require_share(~kept[visible], p, "of the weights were dropped")
    pairs = {"calls": (kept, kept_again, visible)}
    for dim, name in enumerate(("batch rows", "heads", "queries", "keys")):
        # Each even index against the next, so that the comparisons are independent.
        even = torch.arange(0, kept.shape[dim] - 1, 2, device=device)
        both = visible.index_select(dim, even) & visible.index_select(dim, even + 1)
        pairs[name] = kept.index_select(dim, even), kept.index_select(dim, even + 1), both
    for name, (first, second, both) in pairs.items():
        _require_share((first != second)[both], 2 * p * (1 - p), f"of the drops differ between two {name}")

    call.meaning["dropout_factors"] = kept.double() / (1 - p)
    return subject.judge(call, before, out, lse)


def _require_share(events: torch.Tensor, chance: float, what: str) -> None:
    share = events.double().mean().item()
    if abs(share - chance) > _SIGMAS * math.sqrt(chance * (1 - chance) / events.numel()):
        raise Wrong(f"{share:.1%} {what}, where {chance:.1%} should")


def halves(subject: Subject, device: torch.device) -> dict[str, float]:
    """Two halves of the keys, merged by their LSE, equal the whole. One batch row sees none of the second."""
    whole = subject.case.build(device)
    middle = whole.k_len // 2
    keep = torch.ones(whole.batch, 1, 1, whole.k_len, dtype=torch.bool, device=device)
    keep[-1, ..., middle:] = False
    outs, lses = [], []
    for keys in (slice(middle), slice(middle, None)):
        half = replace(whole, key=whole.key[:, :, keys], value=whole.value[:, :, keys], arguments={})
        half.hide(keep[..., keys], keep[..., keys].clone())
        before, out, lse = subject.start(half)
        subject.judge(half, before, out, lse)
        assert lse is not None
        outs.append(out.double())
        lses.append(lse.double())
    merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
    error = reference.relative_error(
        merged, reference.attention(whole.query, whole.key, whole.value, keep=keep)[0]
    )
    if not error <= subject.bounds.out:
        raise Wrong(f"the merged halves have error {error:.2g}; the bound is {subject.bounds.out:.2g}")
    return {"out": error}


def long_sum(subject: Subject, device: torch.device) -> dict[str, float]:
    short, long = (
        subject.compare(replace(subject.case, k_len=k_len).build(device))["out"] for k_len in (4096, 131_072)
    )
    if long > 2 * short:
        raise Wrong(f"the error grows from {short:.2g} at 4,096 keys to {long:.2g} at 131,072")
    return {"out": long}


def fresh_masks(subject: Subject, device: torch.device) -> dict[str, float]:
    """Freed masks return at the same address, and `.data` hides a write: both would fool a cache."""
    call = subject.case.build(device)
    i, j = call.indices()
    worst = 0.0
    for step in range(21):
        keep = (i - j).abs() <= 15 * (step * 8 % 21)
        if step < 20:
            del call.arguments["attn_mask"]
            call.hide(keep, keep.clone())
        else:
            call.arguments["attn_mask"].data.copy_(keep)
            call.keep = keep
        worst = max(worst, subject.compare(call)["out"])
    return {"out": worst}


def memory(subject: Subject, device: torch.device) -> dict[str, float]:
    call = subject.case.build(device)
    errors = subject.compare(call)  # First, since compilers take memory of their own.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    subject.attend(call)
    extra = torch.cuda.max_memory_allocated(device) - before
    scores = call.query.nbytes // call.query.shape[-1] * call.k_len
    if extra > scores / 2:
        raise Wrong(f"took {extra / 2**20:.0f} MiB, which is of the order of all scores ({scores >> 20} MiB)")
    return errors


PROCEDURES: dict[str, Callable[[Subject, torch.device], dict[str, float]]] = {
    procedure.__name__: procedure for procedure in (once, dropout, halves, long_sum, fresh_masks, memory)
}
