"""The public mask constructors: each checks its arguments and copies its tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import assert_async, dispatch_mode_count
from attention_dispatch.compat.tracing import in_torch_func
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import BlockSparse, Documents, KeyPadding, Packed, PrefixLM, Window
from attention_dispatch.masks.tensors import MAX_LENGTH, as_4d, unexpanded
from attention_dispatch.masks.varlen import Sequences, Vectors

_WIDEST = 1 << 40  # Wider than any sequence, and safe to add to an int64 index.


def causal(align: str = "top_left") -> Mask:
    """Query `i` sees key `j` when `j <= i`. With "bottom_right", `i` first moves by `k_len - q_len`."""
    return Window(None, 0, _is_bottom_right(align))


def sliding_window(left: int, right: int = 0, *, align: str = "top_left") -> Mask:
    """Query `i` sees key `j` when `i - left <= j <= i + right`. `align` is as in `causal`."""
    return Window(_count("left", left, 0), _count("right", right, 0), _is_bottom_right(align))


def key_padding(keep: Tensor) -> Mask:
    """Every query of row `b` sees key `j` when `keep[b, j]`. `keep` holds bools, or integers 0 and 1."""
    keep = _tensor("keep", keep, (1, 2), "(batch, k_len)", bool_allowed=True)
    _require_flags("keep", keep, "pass True for the keys to keep, such as mask == 0 for an additive mask")
    return KeyPadding(torch.atleast_2d(_copy(keep, torch.bool)))


def documents(ids: Tensor, key_ids: Tensor | None = None) -> Mask:
    """A query sees the keys with its own id, contiguous or not. Ids are (batch, length) or (length,).

    It is not causal by itself.
    """
    ids = _ids("ids", ids)
    return Documents(ids, ids if key_ids is None else _ids("key_ids", key_ids))


def packed(cu_seqlens: Tensor, key_cu_seqlens: Tensor | None = None) -> Mask:
    """A query sees the keys of its own run. Run `n` is tokens `cu_seqlens[n]` to `cu_seqlens[n + 1] - 1`.

    The offsets rise from 0, and serve every batch row. A token past the last one lies in no run. It is not
    causal by itself, and `causal() & packed(...)` has one diagonal for the whole call.
    """
    offsets, end = _offsets("cu_seqlens", cu_seqlens)
    key_offsets, key_end = (
        (offsets, end) if key_cu_seqlens is None else _offsets("key_cu_seqlens", key_cu_seqlens)
    )
    if offsets.shape != key_offsets.shape:
        raise InvalidArguments(
            f"cu_seqlens has {offsets.shape[0]} offsets and key_cu_seqlens {key_offsets.shape[0]}; "
            "give both the same number of runs"
        )
    return Packed(offsets, key_offsets, None if end is None or key_end is None else (end, key_end))


def sequences(
    cu_seqlens: Tensor | None = None,
    key_cu_seqlens: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    window: tuple[int | None, int | None] = (None, None),
    align: str = "top_left",
) -> Mask:
    """A query sees its own sequence, which has its own diagonal, as in FlashAttention's varlen calls.

    Where this is the whole mask, our kernels sort it in one launch on each call and never wait, and unused
    keys and values may hold NaN. Up to 64 queries with no gradient go to the decoding kernel, which loads no
    unused key of a batch row. Other calls that have unused keys copy the keys and values, with zeros there.

    Args:
        cu_seqlens: Offsets, as in `packed`. Without them, each row of the batch is one sequence.
        key_cu_seqlens: The keys' offsets, if they differ.
        lengths: The queries that each sequence uses. The rest see nothing.
        key_lengths: Where each sequence's keys in use end, counted from its own start.
        key_starts: Where they begin, likewise.
        window: (left, right) as in `sliding_window`. None leaves a side open, so `(None, 0)` is causal.
        align: As in `causal`, within the queries and keys in use.
    """
    offsets = key_offsets = count = ends = None
    if cu_seqlens is not None:
        runs: Any = packed(cu_seqlens, key_cu_seqlens)
        offsets, key_offsets, ends = runs.cu_seqlens, runs.key_cu_seqlens, runs.ends
        count = offsets.shape[0] - 1
    elif key_cu_seqlens is not None:
        raise InvalidArguments("key_cu_seqlens came without cu_seqlens; pass both")
    used: list[Tensor | None] = []
    for name, given in (("lengths", lengths), ("key_lengths", key_lengths), ("key_starts", key_starts)):
        vector = None if given is None else index_vector(name, given, count).clone()
        if vector is not None:
            count = vector.shape[0]
            _require(vector >= 0, vector, f"{name} holds a negative number", "pass counts of 0 or more")
        used.append(vector)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InvalidArguments(f"window={window!r} is not valid; pass (left, right), or (None, 0) for causal")
    left, right = (None if side is None else _count("window", side, 0, MAX_LENGTH) for side in window)
    mask = Sequences(Vectors(offsets, key_offsets, *used), left, right, _is_bottom_right(align))
    mask.ends = ends
    return mask


def prefix_lm(lengths: Tensor | Sequence[int] | int) -> Mask:
    """Query `i` of row `b` sees key `j` when `j < lengths[b]` or `j <= i`.

    `lengths` is (batch,), or one integer.
    """
    lengths = _copy(_tensor("lengths", lengths, (0, 1), "(batch,)"), torch.int64).reshape(-1)
    _require(lengths >= 0, lengths, "lengths holds a negative number", "pass prefix lengths of 0 or more")
    return PrefixLM(lengths)


def block_sparse(blocks: Tensor, block_size: int | tuple[int, int]) -> Mask:
    """Query `i` sees key `j` when `blocks[b, h, i // size, j // size]`. A pair of sizes is (rows, keys).

    `blocks` holds bools, or 0 and 1, and broadcasts. In these cases a new mask costs our kernels time in
    proportion to its blocks, and never waits for the GPU. So does a `BlockMask` with no `mask_mod`.

    - Multiples of (64, 128), which are fastest, alone or joined by `&` with a causal mask, a window, key
      padding or a tensor.
    - Other sizes that cut a 64 by 128 tile into up to 8 parts, such as 64 or 32, alone or with a causal mask
      or a window.

    Any other case takes the general analysis, which looks into each doubtful tile and may wait.
    """
    blocks = _tensor("blocks", blocks, (2, 3, 4), "(batch, heads, row blocks, key blocks)", bool_allowed=True)
    is_pair = isinstance(block_size, (tuple, list)) and len(block_size) == 2
    sizes: Any = block_size if is_pair else (block_size, block_size)
    rows, keys = (_count("block_size", size, 1, MAX_LENGTH) for size in sizes)
    blocks = unexpanded(as_4d(blocks))
    _require_flags("blocks", blocks, "pass True for the blocks to keep, not their indices or a bias")
    return BlockSparse(_copy(blocks, torch.bool), rows, keys)


def index_vector(name: str, value: Any, size: int | None = None) -> Tensor:
    """As contiguous int32, which is `value` itself if it is that already."""
    if type(value) is not Tensor or value.dtype is not torch.int32 or value.ndim != 1:
        value = _tensor(name, value, (1,), "(sequences,), or one longer for offsets")
        value = value.long().clamp(-MAX_LENGTH, MAX_LENGTH).int()
    if size is not None and value.shape[0] != size:
        raise InvalidArguments(f"{name} has {value.shape[0]} numbers; pass {size}, to match the sequences")
    return value.contiguous()


def check_offsets(offsets: Tensor, key_offsets: Tensor, q_len: int, k_len: int) -> None:
    """As far as it can with no launch and no wait. Zeros may pad both to a fixed count."""
    fix = "pass running totals, such as [0, 3, 8] for lengths 3 and 5"
    if offsets.shape[0] < 2:
        raise InvalidArguments(f"cu_seqlens_q has {offsets.shape[0]} offsets; {fix}")
    if is_readable(offsets) and key_offsets.is_cpu:
        for name, given, length in (("cu_seqlens_q", offsets, q_len), ("cu_seqlens_k", key_offsets, k_len)):
            totals = given.tolist()
            while len(totals) > 1 and totals[-1] == 0:
                totals.pop()
            if totals != sorted(totals) or totals[0] < 0 or totals[-1] > length:
                raise InvalidArguments(f"{name} does not rise within the {length} tokens; {fix}")


def _is_bottom_right(align: str) -> bool:
    name = str(align).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in ("top_left", "bottom_right"):
        raise InvalidArguments(f"align={align!r} is unknown; pass 'top_left' or 'bottom_right'")
    return name == "bottom_right"


def _count(name: str, value: Any, least: int, most: int = _WIDEST) -> Any:
    """A width past `most` covers every sequence, as `most` does."""
    if not isinstance(value, (int, torch.SymInt, Tensor)) and hasattr(value, "__index__"):
        value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
        raise InvalidArguments(f"{name}={value!r} is not valid; pass an integer of {least} or more")
    return min(value, most)


def _tensor(name: str, value: Any, ranks: tuple[int, ...], shape: str, bool_allowed: bool = False) -> Tensor:
    wanted = f"pass {'a bool' if bool_allowed else 'an integer'} tensor of shape {shape}"
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidArguments(f"{name} is a {type(value).__name__} ({error}); {wanted}") from None
    if value.is_floating_point() or value.is_complex() or (value.dtype == torch.bool and not bool_allowed):
        raise InvalidArguments(f"{name} is {value.dtype}; {wanted}")
    if value.dim() not in ranks:
        raise InvalidArguments(f"{name} has shape {tuple(value.shape)}; {wanted}")
    return value


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be read without waiting for a GPU or breaking a trace."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    return not (dispatch_mode_count() or in_torch_func())


def _require(valid: Tensor, values: Tensor, fault: str, fix: str) -> None:
    """A GPU or a graph fails when it gets here, as at an index out of range. Inductor escapes no quotes."""
    if is_readable(valid):
        if not valid.all():
            raise InvalidArguments(f"{fault} ({values[~valid][0].item()}); {fix}")
    elif valid.is_cpu or valid.is_cuda:
        # vmap has no rule for the assertion, so it is made on the whole batch, which a trace can't reach.
        if not torch.compiler.is_compiling():
            valid = torch.func.debug_unwrap(valid)
        elif in_torch_func():
            return
        assert_async(valid.all(), f"attention_dispatch.masks: {fault}; {fix}")


def _require_flags(name: str, flags: Tensor, fix: str) -> None:
    if flags.dtype != torch.bool:
        _require((flags == 0) | (flags == 1), flags, f"{name} holds an integer that is not 0 or 1", fix)


def _ids(name: str, ids: Tensor) -> Tensor:
    return torch.atleast_2d(_copy(_tensor(name, ids, (1, 2), "(batch, length)"), torch.int64))


def _offsets(name: str, offsets: Tensor) -> tuple[Tensor, int | None]:
    offsets = _tensor(name, offsets, (1,), "(runs + 1,)")
    fix = "pass running totals that start at 0, such as [0, 3, 8] for lengths 3 and 5"
    if offsets.shape[0] < 2:
        raise InvalidArguments(f"{name} has {offsets.shape[0]} offsets; {fix}")
    offsets = offsets.long()
    rises = torch.cat([offsets[:1] == 0, offsets[1:] >= offsets[:-1]])
    _require(rises, offsets, f"{name} does not rise from 0", fix)
    limit = f"pass lengths of up to {MAX_LENGTH}"
    _require(offsets[-1:] <= MAX_LENGTH, offsets[-1:], f"{name} ends past int32", limit)
    return _copy(offsets, torch.int32), int(offsets[-1]) if is_readable(offsets) else None
