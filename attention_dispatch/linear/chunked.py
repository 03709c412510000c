"""Linear attention a chunk at a time: matrix products inside each chunk, and the state between chunks.

Unless the decay is known to be mild, every exponent is a sum of log decays, never a difference of two running
sums. So nothing overflows or cancels, however strong the decay, and -inf is simply a factor of 0.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.tracing import in_torch_func
from attention_dispatch.linear.recurrent import Tokens

# Scores cost a chunk's length per token and states cost its inverse. Both sizes are powers of two.
_CHUNK = 64
_CPU_CHUNK = 32
# Elements of `key` taken at once. A CPU wants them in its cache; a GPU wants few launches.
_SPAN_ELEMENTS = 2**25
_CPU_SPAN_ELEMENTS = 2**17


class _Chunks(NamedTuple):
    """Chunks with their decay applied.

    `readers` are the queries, then the delta rule's keys or `low_rank`'s a. `keys` are the keys, then its b.
    """

    scores: Tensor  # (readers, keys, chunks, rows, size, size): reader i on key j <= i, and zero above.
    readers: Tensor  # (readers, 1, chunks, rows, size, key_dim), decayed from the chunk's start.
    keys: Tensor  # (keys, chunks, rows, size, key_dim), decayed to the chunk's end.
    decay: Tensor | None  # (chunks, rows, 1 or key_dim, 1): what is left of a state after the chunk.


class _System(NamedTuple):
    """Writes under `keys` that depend on what is read, from the state and from a chunk's earlier writes:

    writes = targets - readers @ state - overlaps.tril(-1) @ writes
    """

    overlaps: Tensor
    targets: Tensor
    readers: Tensor
    keys: Tensor


# What the queries read from their own chunk, the state at the start of each chunk, and the last state.
_Carried = tuple[Tensor, Tensor, Tensor]


def chunk_by_chunk(tokens: Tokens, state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """What `token_by_token` gives, with `beta` or `low_rank` but not both. Sums take the state's dtype."""
    key, value = tokens.key, tokens.value
    batch, heads, length, key_dim = key.shape
    size, span_elements = (_CPU_CHUNK, _CPU_SPAN_ELEMENTS) if key.is_cpu else (_CHUNK, _SPAN_ELEMENTS)
    while size >= 2 * length:
        size //= 2
    span = size * max(1, span_elements // (batch * heads * size * key_dim))
    count = -(-length // span)
    # split and unbind, not indexing: the backward of each index would fill a tensor of the whole length.
    spans = [[None] * count if x is None else x.split(span, 2) for x in tokens]
    state = state.flatten(0, 1)
    to_chunks = partial(_to_chunks, size=size, dtype=state.dtype)
    outputs = []
    for parts in zip(*spans, strict=True):
        out, state = _span(Tokens(*parts).map(to_chunks), state, scale)
        outputs.append(out.to(value.dtype).transpose(0, 1))
    out = torch.cat(outputs, 1).reshape(batch, heads, -1, value.shape[3])
    return out[:, :, :length], state.unflatten(0, (batch, heads))


def _to_chunks(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """(batch, heads, length, dim) as (chunks, rows, size, dim). Tokens of zeros leave the state as it is."""
    if x.shape[2] % size:
        x = F.pad(x, (0, 0, 0, -x.shape[2] % size))
    return x.unflatten(2, (-1, size)).permute(2, 0, 1, 3, 4).contiguous().to(dtype).flatten(1, 2)


def _span(tokens: Tokens, state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta, a, b = tokens
    if a is not None and b is not None:
        # A token's `a` reads the state as the token before left it, so it is scored in that one's place.
        early_a = F.pad(a[..., 1:, :], (0, 0, 0, 1))
        chunks = _decay(torch.stack([query, early_a]), torch.stack([key, b]), log_decay)
        within, starts, state = _carry_low_rank(chunks, a[..., :1, :], value, state)
    elif beta is not None:
        chunks = _decay(torch.stack([query, key * beta]), key[None], log_decay)
        within, starts, state = _carry_delta(chunks, value * beta, state)
    else:
        chunks = _decay(query[None], key[None], log_decay)
        within, starts, state = _carry(chunks, value, state)
    queries = chunks.readers[0].flatten(0, 2)
    out = torch.baddbmm(within.flatten(0, 1), queries, starts.flatten(0, 1), beta=scale, alpha=scale)
    return out.view_as(value), state


def _decay(readers: Tensor, keys: Tensor, log_decay: Tensor | None) -> _Chunks:
    readers = readers[:, None]
    if log_decay is None:
        return _Chunks(_products(readers, keys).tril(), readers, keys, None)
    if _is_mild(log_decay):
        return _decay_by_division(readers, keys, log_decay)
    return (_decay_by_token if log_decay.shape[-1] == 1 else _decay_by_channel)(readers, keys, log_decay)


def _products(readers: Tensor, keys: Tensor) -> Tensor:
    """`readers @ keys.mT`, without the copies of both that its broadcast would make."""
    if len(readers) == 1:
        return readers @ keys.mT
    products = [reader @ key.mT for reader in readers.squeeze(1).unbind() for key in keys.unbind()]
    return torch.stack(products).unflatten(0, (len(readers), len(keys)))


def _is_mild(log_decay: Tensor) -> bool:
    """Whether log decays average under 1 in each chunk. Only an eager CPU can look without a stall."""
    if not log_decay.is_cpu or torch.compiler.is_compiling() or in_torch_func():
        return False
    return bool(log_decay.detach().abs().sum(-2).max() < log_decay.shape[-2])


def _decay_by_division(readers: Tensor, keys: Tensor, log_decay: Tensor) -> _Chunks:
    """The quick way, which strong decay would overflow."""
    from_start = log_decay.cumsum(-2).exp()
    readers, keys, decay = readers * from_start, keys / from_start, from_start[..., -1:, :]
    return _Chunks(_products(readers, keys).tril(), readers, keys * decay, decay.mT)


def _exp(log_decay: Tensor) -> Tensor:
    """exp, but zero far below rounding: products of such factors are subnormal, and stall a CPU."""
    floor = torch.finfo(log_decay.dtype).eps ** 2
    return F.threshold(log_decay.clamp_min(-80).exp(), floor, 0.0)


def _decay_by_token(readers: Tensor, keys: Tensor, log_decay: Tensor) -> _Chunks:
    size = keys.shape[-2]
    # Entry (i, j) sums the log decays of tokens j + 1 to i.
    between = _exp(log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(-2))
    from_start = _exp(log_decay.cumsum(-2))
    scores = (_products(readers, keys) * between).tril()
    return _Chunks(scores, readers * from_start, keys * between[..., -1, :, None], from_start[..., -1:, :])


def _decay_by_channel(readers: Tensor, keys: Tensor, log_decay: Tensor) -> _Chunks:
    """Join runs of 1, 2, 4, ... tokens in pairs, until each run is a chunk.

    Readers are kept decayed from their run's start, and keys to its end. Two neighbours meet at one point, so
    the scores of the later on the earlier are a plain matrix product.
    """
    size = keys.shape[-2]
    scores = (readers * keys).sum(-1)[..., None, None]
    decay = _exp(log_decay)
    readers = readers * decay
    run = 1
    while run < size:
        readers, keys = readers.unflatten(-2, (-1, 2, run)), keys.unflatten(-2, (-1, 2, run))
        across = readers.select(-3, 1) @ keys.select(-3, 0).mT
        earlier, later = scores.unflatten(-3, (-1, 2)).unbind(-3)
        scores = torch.cat([F.pad(earlier, (0, run)), torch.cat([across, later], -1)], -2)

        earlier, later = decay.unflatten(-2, (-1, 2, 1)).unbind(-3)
        one = earlier.new_ones(()).expand_as(earlier)
        readers = (readers * torch.stack([one, earlier], -3)).flatten(-4, -2)
        keys = (keys * torch.stack([later, one], -3)).flatten(-4, -2)
        log_decay = torch.add(*log_decay.unflatten(-2, (-1, 2)).unbind(-2))
        decay = _exp(log_decay)
        run *= 2
    return _Chunks(scores.squeeze(-3), readers, keys, decay.mT)


def _carry(chunks: _Chunks, value: Tensor, state: Tensor) -> _Carried:
    decays = None if chunks.decay is None else chunks.decay.unbind()
    starts = []
    for index, added in enumerate((chunks.keys.squeeze(0).mT @ value).unbind()):
        starts.append(state)
        state = added + state if decays is None else torch.addcmul(added, decays[index], state)
    return chunks.scores.squeeze((0, 1)) @ value, torch.stack(starts), state


def _carry_delta(chunks: _Chunks, targets: Tensor, state: Tensor) -> _Carried:
    """A token writes its target less what its key reads."""
    scores, overlaps = chunks.scores.squeeze(1).unbind()
    system = _System(overlaps, targets, chunks.readers[1, 0], chunks.keys.squeeze(0))
    writes, starts, state = _solve(system, chunks.decay, None, state)
    return scores @ writes, starts, state


def _carry_low_rank(chunks: _Chunks, first_a: Tensor, value: Tensor, state: Tensor) -> _Carried:
    """A token writes its value under its key, and under `b` whatever its `a` reads."""
    query_scores, early_scores = chunks.scores.unbind()
    query_on_key, query_on_b = query_scores.unbind()
    a_on_key, a_on_b = F.pad(early_scores[..., :-1, :], (0, 0, 1, 0)).unbind()
    a = torch.cat([first_a, chunks.readers[1, 0, ..., :-1, :]], -2)
    key, b = chunks.keys.unbind()
    writes, starts, state = _solve(
        _System(-a_on_b, a_on_key @ value, -a, b), chunks.decay, key.mT @ value, state
    )
    return query_on_key @ value + query_on_b @ writes, starts, state


def _solve(
    system: _System, decay: Tensor | None, added: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The writes, the state at the start of each chunk, and the last. Each chunk also adds its `added`.

    The system is triangular, and its inverse does not depend on the state.
    """
    overlaps = system.overlaps
    identity = torch.eye(overlaps.shape[-1], dtype=overlaps.dtype, device=overlaps.device)
    inverses = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    decays, additions = (None if x is None else x.unbind() for x in (decay, added))
    steps = zip(
        *(x.unbind() for x in (inverses, system.targets, system.readers, system.keys.mT)), strict=True
    )
    writes, starts = [], []
    for index, (inverse, target, reader, key_columns) in enumerate(steps):
        starts.append(state)
        writes.append(torch.bmm(inverse, torch.baddbmm(target, reader, state, alpha=-1)))
        if decays is not None:
            state = decays[index] * state
        if additions is not None:
            state = state + additions[index]
        state = torch.baddbmm(state, key_columns, writes[-1])
    return torch.stack(writes), torch.stack(starts), state
