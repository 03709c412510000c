"""FlashAttention's KV cache: appending, rotary embedding, and rows or pages chosen by index."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.drop_in.autocast import joined
from attention_dispatch.drop_in.calls import Reach
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.constructors import index_vector, is_readable


class Cache(NamedTuple):
    """`keys` and `values` are (rows, length, heads, dim), or with `pages`, (pages, page size, heads, dim).

    `lengths` count the left padding. `rows` has the row of the cache, or of `pages`, for each sequence.
    """

    keys: Tensor
    values: Tensor
    lengths: Any
    rows: Tensor | None
    pages: Tensor | None

    @property
    def capacity(self) -> int:
        return self.keys.shape[1] * (1 if self.pages is None else self.pages.shape[1])


class Rotary(NamedTuple):
    """`cos` and `sin` are (positions, rotated dims / 2). Without `starts`, it starts at the cache's end."""

    cos: Any
    sin: Any
    interleaved: bool
    starts: Tensor | None = None


def decoding_step(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: Cache, rotary: Rotary, window: Reach
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Appends `k` and `v`. Returns the query, keys and values to attend, and each row's count of keys."""
    if q.ndim != 4:
        raise InvalidArguments(f"q is {tuple(q.shape)}; give it the layout (batch, length, heads, dim)")
    batch = q.shape[0]
    cache = _checked(cache, batch, 0 if k is None else k.shape[1])
    lengths, rotates = cache.lengths, rotary.cos is not None or rotary.sin is not None
    if k is not None or v is not None or rotates:
        k, v = _checked_tokens(k, v, cache, batch)
        if rotates:
            starts = (
                lengths if rotary.starts is None else index_vector("rotary_seqlens", rotary.starts, batch)
            )
            # With no mask, every query stands at the first new position.
            count = 1 if window[0] is None and window[1] is None else q.shape[1]
            q = _rotated(q, rotary, _positions(starts, count, q.device))
            k = _rotated(k, rotary, _positions(starts, k.shape[1], q.device))
        _append(cache, k, v)
        lengths = lengths + k.shape[1]
    if lengths is None or isinstance(lengths, Tensor):
        return q, *_rows_of(cache, batch), lengths
    return q, *_rows_of(cache, batch, lengths), None


def packed_cache(cache: Cache, batch: int) -> tuple[Tensor, Tensor, Tensor, Any]:
    """The cache as packed keys and values, with their offsets and the lengths in use."""
    cache = _checked(cache, batch, 0)
    used = cache.lengths if isinstance(cache.lengths, Tensor) else None
    keys, values = _rows_of(cache, batch, cache.lengths if used is None else None)
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=keys.device) * keys.shape[1]
    return keys.flatten(0, 1), values.flatten(0, 1), offsets, used


def packed_pages(k: Tensor, v: Tensor, pages: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, ...]:
    """As `packed_cache`, for a varlen call, whose key offsets give only the lengths.

    `max_seqlen_k` would shorten the copy, but one that is stale, as in a CUDA graph, would lose keys.
    """
    offsets = index_vector("cu_seqlens_k", cu_seqlens)
    used = torch.where(offsets[1:] == 0, 0, offsets.diff())  # Zeros may pad the offsets.
    return packed_cache(Cache(k, v, used, None, pages), len(used))


def _rows_of(cache: Cache, batch: int, longest: int | None = None) -> tuple[Tensor, Tensor]:
    """Each sequence's first `longest` keys and values. They are copies if `rows` or `pages` choose them."""
    keys, values, _, rows, pages = cache
    if pages is not None:
        pages = pages if rows is None else pages.index_select(0, rows)
        pages = pages if longest is None else pages[:, : -(-longest // keys.shape[1])]
        # An entry past a sequence's end may hold anything.
        chosen, length = pages.clamp(0, keys.shape[0] - 1).flatten(), pages.shape[1] * keys.shape[1]
        keys, values = (x.index_select(0, chosen).view(batch, length, *x.shape[2:]) for x in (keys, values))
    if longest is not None:
        keys, values = keys[:, :longest], values[:, :longest]
    if pages is None and rows is not None:
        return keys.index_select(0, rows), values.index_select(0, rows)
    return (keys, values) if keys.shape[0] == batch else (keys[:batch], values[:batch])


def _check_pages(pages: Any, rows: int | None) -> None:
    is_table = isinstance(pages, Tensor) and pages.ndim == 2 and pages.dtype in (torch.int32, torch.int64)
    if not is_table or (rows is not None and pages.shape[0] != rows):
        found = f"{pages.dtype} {tuple(pages.shape)}" if isinstance(pages, Tensor) else repr(pages)
        raise InvalidArguments(f"the table of pages is {found}; pass int32 (batch, most pages of a sequence)")


def _checked(cache: Cache, batch: int, new: int) -> Cache:
    keys, values, lengths, rows, pages = cache
    if keys.ndim != 4 or values.shape[:-1] != keys.shape[:-1]:
        raise InvalidArguments(
            f"the cache's keys are {tuple(keys.shape)} and its values {tuple(values.shape)}; "
            "give both the layout (batch or pages, length, heads, dim)"
        )
    rows = None if rows is None else index_vector("cache_batch_idx", rows, batch)
    if pages is not None:
        _check_pages(pages, batch if rows is None else None)
    elif rows is None and keys.shape[0] < batch:
        raise InvalidArguments(f"the cache has {keys.shape[0]} rows, and q {batch}; give it a row for each")
    known = [] if lengths is None else [lengths]
    if lengths is not None and not isinstance(lengths, (int, torch.SymInt)):
        lengths = index_vector("cache_seqlens", lengths, batch)
        known = lengths.tolist() if is_readable(lengths) else []
    for length in known:
        if length < 0 or length + new > cache.capacity:
            raise InvalidArguments(
                f"cache_seqlens holds {length}, and {new} tokens are new, but the cache has room for "
                f"{cache.capacity}; pass lengths from 0 to {cache.capacity - new}, or a longer cache"
            )
    if rows is not None and is_readable(rows):
        _check_range("cache_batch_idx", rows, keys.shape[0] if pages is None else pages.shape[0], "rows")
    if pages is not None and is_readable(pages) and known and (rows is None or is_readable(rows)):
        table = pages if rows is None else pages[rows]
        starts = torch.arange(table.shape[1], device=table.device) * keys.shape[1]
        ends = torch.tensor(known, device=table.device)[:, None] + new
        # Earlier pages may have been freed, once they lie in the left padding or behind a window.
        newest = (starts < ends) & (ends - max(new, 1) < starts + keys.shape[1])
        _check_range("the table of pages", table.masked_select(newest), keys.shape[0], "pages")
    return Cache(keys, values, lengths, rows, pages)


def _check_range(name: str, indices: Tensor, count: int, things: str) -> None:
    """Indexing would take a negative one from the end, and so write over another sequence's keys."""
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.numel():
        raise InvalidArguments(
            f"{name} holds {int(outside[0])} for tokens in use, and there are {count} {things}; "
            f"pass indices from 0 to {count - 1}"
        )


def _checked_tokens(k: Tensor | None, v: Tensor | None, cache: Cache, batch: int) -> tuple[Tensor, Tensor]:
    if k is None or v is None or cache.lengths is None:
        raise InvalidArguments("appending and rotary embedding need k, v and cache_seqlens; pass all three")
    for name, new, held in (("k", k, cache.keys), ("v", v, cache.values)):
        wanted = batch, k.shape[1], *held.shape[2:]
        if new.shape != wanted or new.dtype != held.dtype:
            raise InvalidArguments(f"{name} is {new.dtype} {tuple(new.shape)}; pass {held.dtype} {wanted}")
    return k, v


def _positions(starts: Any, count: int, device: torch.device) -> Tensor:
    """(batch or 1, count)."""
    if not isinstance(starts, Tensor):
        return torch.arange(starts, starts + count, device=device)[None]
    return starts[:, None] if count == 1 else starts[:, None] + torch.arange(count, device=device)


def _rotated(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    cos, sin, interleaved, _ = rotary
    if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise InvalidArguments(
            f"pass rotary_cos and rotary_sin of one shape, (positions, up to {x.shape[3] // 2})"
        )
    half, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(wide) for table in (cos, sin))
    pairs, axis = ((half, 2), 4) if interleaved else ((2, half), 3)
    real, imaginary = x[..., : 2 * half].unflatten(3, pairs).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(3)
    return (
        turned.to(x.dtype) if 2 * half == x.shape[3] else joined([turned.to(x.dtype), x[..., 2 * half :]], 3)
    )


def _append(cache: Cache, k: Tensor, v: Tensor) -> None:
    keys, values, lengths, rows, pages = cache
    batch, count = k.shape[:2]
    place: Any
    if rows is None and pages is None and not isinstance(lengths, Tensor):
        place = slice(batch), slice(lengths, lengths + count)
    else:
        chosen = (torch.arange(batch, device=k.device) if rows is None else rows)[:, None]
        at, size = _positions(lengths, count, k.device), keys.shape[1]
        place = (chosen, at) if pages is None else (pages[chosen, at // size], at % size)
    with torch.no_grad():  # A cache that joined the graph would hold every step's activations.
        keys[place], values[place] = k, v
