"""`xformers.ops.fmha.attn_bias`. Decoding loops edit a bias in place, so each call reads its fields anew."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import is_capturing
from attention_dispatch.drop_in.autocast import joined
from attention_dispatch.drop_in.missing import missing_names, refuse
from attention_dispatch.drop_in.xformers.ops.fmha.lengths import Device, SeqLenInfo
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks import causal, sliding_window
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import Window
from attention_dispatch.masks.tensors import MAX_LENGTH
from attention_dispatch.masks.varlen import Sequences, Vectors

Bias = TypeVar("Bias", bound="AttentionBias")

__getattr__ = missing_names("xformers.ops.fmha.attn_bias")

# A CUDA graph reads a bias's offsets, and may outlive it.
_captured: dict[int, Tensor] = {}


class AttentionBias:
    """The base of the biases. For one of your own, pass the tensor that it materializes."""

    def _mask(self) -> tuple[Mask | None, bool]:
        """The keys that it keeps, and whether a causal mask applies on top."""
        return None, False

    def _for_call(self, query: Tensor, key: Tensor) -> tuple[Any, bool]:
        """The dispatcher's `attn_mask` and `is_causal`."""
        mask, is_causal = self._mask()
        if mask is None and not is_causal:
            refuse(f"a bias of your own, {type(self).__name__}", "pass what its materialize() returns")
        return mask, is_causal

    def to(self: Bias, device: Device) -> Bias:
        return self

    def materialize(
        self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """As a tensor to add to the scores."""
        own, is_causal = self._mask()
        if own is None and not is_causal:
            raise NotImplementedError(f"{type(self).__name__} must define materialize")
        bias = torch.zeros(shape, dtype=dtype, device=device)
        for mask in (own, causal() if is_causal else None):
            if mask is not None:
                bias.masked_fill_(~mask.to_dense(shape[-2], shape[-1], device=device)[0, 0], -math.inf)
        return bias


class LowerTriangularMask(AttentionBias):
    """Causal, aligned top-left."""

    def __init__(self, device: Device = None) -> None:
        pass

    def _mask(self) -> tuple[Mask | None, bool]:
        return None, True

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal, aligned top-left, with a tensor added to the scores."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _for_call(self, query: Tensor, key: Tensor) -> tuple[Any, bool]:
        return self._bias, True

    def to(self, device: Device) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))

    def materialize(
        self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, aligned bottom-right."""

    def _mask(self) -> tuple[Mask | None, bool]:
        return Window(None, 0, True), False

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """A query sees the `_window_size` keys that end at its diagonal."""

    _window_size: int

    def __post_init__(self) -> None:
        _keys_before(self._window_size)

    def _mask(self) -> tuple[Mask | None, bool]:
        return Window(_keys_before(self._window_size), 0, True), False


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    """A query sees its diagonal's key, and this many on each side."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        self._mask()

    def _mask(self) -> tuple[Mask | None, bool]:
        left, right = self.window_left, self.window_right
        if type(left) is type(right) is int and 0 <= left < MAX_LENGTH and 0 <= right < MAX_LENGTH:
            return Window(left, right, True), False  # Without the constructor's slower checks.
        return sliding_window(left, right, align="bottom_right"), False


@dataclass
class _Blocks(AttentionBias):
    """Sequences that lie end to end in a batch of one row, and see only themselves."""

    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo

    def __post_init__(self) -> None:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        if len(queries.seqlen_py) != len(keys.seqlen_py):
            counts = f"q_seqlen has {len(queries.seqlen_py)} lengths and kv_seqlen {len(keys.seqlen_py)}"
            raise InvalidArguments(f"{counts}; give both one for each sequence")
        self._window()

    def _mask(self) -> tuple[Mask, bool]:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        left, right, bottom_right = self._window()
        is_causal = queries is keys and left is None and right == 0  # Every diagonal is the call's own.
        vectors = Vectors(queries.seqstart, keys.seqstart, None, keys.seqlen)
        return Sequences(
            vectors, left, None if is_causal else right, bottom_right, None, False, True
        ), is_causal

    def _window(self) -> tuple[int | None, int | None, bool]:
        """The keys before and after each block's diagonal, and whether that is aligned bottom-right."""
        return None, None, False

    def _for_call(self, query: Tensor, key: Tensor) -> tuple[Any, bool]:
        shape, (mask, is_causal) = query.shape, self._mask()
        if shape[0] != 1:
            raise InvalidArguments(f"query is {tuple(shape)}; with a block-diagonal bias, pass one batch row")
        if not torch.compiler.is_dynamo_compiling():  # A graph would be specialised on the totals.
            queries, keys = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
            if shape[1] < queries or key.shape[1] < keys:
                raise InvalidArguments(
                    f"the bias has {queries} queries and {keys} keys, but the call has {shape[1]} and "
                    f"{key.shape[1]}; build it for the call's lengths"
                )
            if query.is_cuda and is_capturing():
                _captured.update({id(x): x for x in mask.tensors()})
        return mask, is_causal

    def to(self, device: Device) -> Any:
        queries = self.q_seqinfo.to(device)
        keys = queries if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return dataclasses.replace(self, q_seqinfo=queries, k_seqinfo=keys)


@dataclass
class BlockDiagonalMask(_Blocks):
    """Sequences that lie end to end in one batch row. Make it with `from_seqlens` or `from_tensor_list`."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> "BlockDiagonalMask":
        queries = keys = SeqLenInfo.from_seqlens(q_seqlen, device=device)
        if kv_seqlen is not None and list(kv_seqlen) != queries.seqlen_py:
            keys = SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(queries, keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """The bias for (batch, length, ...) tensors, and those as one of (1, tokens, ...)."""
        return cls._for_batches(tensors, tensors), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        values = None if tensors_v is None else _joined(tensors_v)
        return cls._for_batches(tensors_q, tensors_k), _joined(tensors_q), _joined(tensors_k), values

    @classmethod
    def _for_batches(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> "BlockDiagonalMask":
        lengths = [[x.shape[1] for x in tensors for _ in range(x.shape[0])] for tensors in (queries, keys)]
        bias = cls.from_seqlens(*lengths, device=queries[0].device if len(queries) else None)
        bias._batch_sizes = [x.shape[0] for x in queries]
        return bias

    def split_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo is not self.k_seqinfo:
            raise InvalidArguments("queries and keys have different lengths; call split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    def _fields(self) -> tuple[SeqLenInfo, SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Each sequence is causal, aligned top-left."""

    def _window(self) -> tuple[int | None, int | None, bool]:
        return None, 0, False


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Each sequence is causal, aligned bottom-right."""

    def _window(self) -> tuple[int | None, int | None, bool]:
        return None, 0, True


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """A query sees the `_window_size` keys that end at its sequence's top-left diagonal."""

    _window_size: int = 0

    def _window(self) -> tuple[int | None, int | None, bool]:
        return _keys_before(self._window_size), 0, False


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """A query sees the `_window_size` keys that end at its sequence's bottom-right diagonal."""

    _window_size: int = 0

    def _window(self) -> tuple[int | None, int | None, bool]:
        return _keys_before(self._window_size), 0, True


class BlockDiagonalPaddedKeysMask(_Blocks):
    """For a KV cache: each sequence has room for `kv_padding` keys, and uses the first `kv_seqlen`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        """xformers too ignores `causal_diagonal`."""
        keys = SeqLenInfo.from_seqlens(kv_seqlen, device=device, padding=kv_padding)
        return cls(SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """For a KV cache, and causal: aligned bottom-right within the keys in use."""

    def _window(self) -> tuple[int | None, int | None, bool]:
        return None, 0, True


def _keys_before(window_size: int) -> int:
    is_integer = isinstance(window_size, (int, torch.SymInt)) or hasattr(window_size, "__index__")
    if not is_integer or window_size < 1:
        raise InvalidArguments(f"window_size={window_size!r} is not valid; pass an integer of 1 or more")
    return int(min(window_size, MAX_LENGTH)) - 1


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return joined([x.flatten(0, 1) for x in tensors]).unsqueeze(0)
