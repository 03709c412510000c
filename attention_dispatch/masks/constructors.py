"""The public mask constructors: each checks its arguments and copies its tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import BlockSparse, Documents, KeyPadding, Packed, PrefixLM, Window
from attention_dispatch.masks.tensors import as_4d, unexpanded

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
    return KeyPadding(torch.atleast_2d(_copy(keep, torch.bool)))


def documents(ids: Tensor, key_ids: Tensor | None = None) -> Mask:
    """A query sees the keys with its own id, contiguous or not. Ids are (batch, length) or (length,)."""
    ids = _ids("ids", ids)
    return Documents(ids, ids if key_ids is None else _ids("key_ids", key_ids))


def packed(cu_seqlens: Tensor, key_cu_seqlens: Tensor | None = None) -> Mask:
    """A query sees the keys of its own run. Run `n` is tokens `cu_seqlens[n]` to `cu_seqlens[n + 1] - 1`."""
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


def prefix_lm(lengths: Tensor | Sequence[int] | int) -> Mask:
    """Query `i` of row `b` sees key `j` when `j < lengths[b]` or `j <= i`."""
    lengths = _tensor("lengths", lengths, (0, 1), "(batch,)")
    if _readable(lengths) and bool((lengths < 0).any()):
        raise InvalidArguments(f"lengths holds {int(lengths.min())}; pass prefix lengths of 0 or more")
    return PrefixLM(_copy(lengths, torch.int64).reshape(-1))


def block_sparse(blocks: Tensor, block_size: int | tuple[int, int]) -> Mask:
    """Query `i` sees key `j` when `blocks[b, h, i // size, j // size]`. A pair of sizes is (rows, keys)."""
    blocks = _tensor("blocks", blocks, (2, 3, 4), "(batch, heads, row blocks, key blocks)", bool_allowed=True)
    is_pair = isinstance(block_size, (tuple, list)) and len(block_size) == 2
    sizes: Any = block_size if is_pair else (block_size, block_size)
    blocks = _copy(unexpanded(as_4d(blocks)), torch.bool)
    return BlockSparse(blocks, _count("block_size", sizes[0], 1), _count("block_size", sizes[1], 1))


def _is_bottom_right(align: str) -> bool:
    name = str(align).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in ("top_left", "bottom_right"):
        raise InvalidArguments(f"align={align!r} is unknown; pass 'top_left' or 'bottom_right'")
    return name == "bottom_right"


def _count(name: str, value: Any, least: int) -> Any:
    if not isinstance(value, (int, torch.SymInt, Tensor)) and hasattr(value, "__index__"):
        value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
        raise InvalidArguments(f"{name}={value!r} is not valid; pass an integer of {least} or more")
    return min(value, _WIDEST)


def _tensor(name: str, value: Any, ranks: tuple[int, ...], shape: str, bool_allowed: bool = False) -> Tensor:
    wanted = f"pass {'a bool' if bool_allowed else 'an integer'} tensor of shape {shape}"
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArguments(f"{name} is a {type(value).__name__} ({error}); {wanted}") from None
    if value.is_floating_point() or value.is_complex() or (value.dtype == torch.bool and not bool_allowed):
        raise InvalidArguments(f"{name} is {value.dtype}; {wanted}")
    if value.dim() not in ranks:
        raise InvalidArguments(f"{name} has shape {tuple(value.shape)}; {wanted}")
    return value


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _readable(tensor: Tensor) -> bool:
    """Whether the values can be checked without waiting for a GPU or breaking a graph."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.device.type == "cpu"


def _ids(name: str, ids: Tensor) -> Tensor:
    ids = _copy(_tensor(name, ids, (1, 2), "(batch, length)", bool_allowed=False), torch.int64)
    return ids if ids.dim() == 2 else ids[None]


def _offsets(name: str, offsets: Tensor) -> tuple[Tensor, int | None]:
    offsets = _tensor(name, offsets, (1,), "(runs + 1,)")
    fix = "pass running totals that start at 0, such as [0, 3, 8] for lengths 3 and 5"
    if offsets.shape[0] < 2:
        raise InvalidArguments(f"{name} has {offsets.shape[0]} offsets; {fix}")
    if not _readable(offsets):
        return _copy(offsets, torch.int32), None
    if offsets[0] != 0 or bool((offsets[1:] < offsets[:-1]).any()):
        raise InvalidArguments(f"{name} does not rise from 0 (it starts {offsets[:4].tolist()}); {fix}")
    return _copy(offsets, torch.int32), int(offsets[-1])
