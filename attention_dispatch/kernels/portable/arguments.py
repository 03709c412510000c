"""A `Problem` as kernel arguments: `Config` is compiled in, and `Scoring` is read at run time."""

from typing import NamedTuple

import torch

from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.portable.dropout import Dropout, dropout_of
from attention_dispatch.kernels.portable.fold import fold
from attention_dispatch.kernels.portable.tiling import Tiling, blocks_in, padded, splits
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.signature import Int32
from attention_dispatch.kernels.tiles.storage import KeyTiles
from attention_dispatch.kernels.views import View, view


class Config(NamedTuple):
    """A kernel works on `rows` queries by `keys` keys at a time."""

    rows: int
    keys: int
    stages: int
    head_dim: int
    padded_head_dim: int
    value_dim: int
    padded_value_dim: int
    split: bool
    bits_by_row: bool
    bias_by_row: bool
    bias_by_key: bool
    late_scale: bool  # Scores stay unscaled until the exponential, where the product costs nothing.
    replay_unit: float


def config_of(problem: Problem, tiling: Tiling) -> Config:
    head_dim, value_dim, bias = problem.query.shape[3], problem.value.shape[3], problem.bias
    return Config(
        tiling.rows,
        tiling.keys,
        tiling.stages,
        head_dim,
        padded(head_dim),
        value_dim,
        padded(value_dim),
        split=splits(problem),
        bits_by_row=not isinstance(problem.tiles, KeyTiles),
        bias_by_row=bias is not None and bias.shape[2] > 1,
        bias_by_key=bias is not None and bias.shape[3] > 1,
        # Only a positive scale, and one that survives as a float32, keeps a hidden score at -inf.
        late_scale=problem.scale > 1e-30 and problem.softcap is None and bias is None,
        replay_unit=replay_unit(problem.query.dtype),
    )


class Sizes(NamedTuple):
    """`group` query heads share a key head. `lower` and `upper` are the band's bounds."""

    batch: Int32
    heads: Int32
    group: Int32
    q_len: Int32
    k_len: Int32
    lower: Int32
    upper: Int32


class Scoring(NamedTuple):
    """All that turns products into weights. What is None is compiled out."""

    sizes: Sizes
    scale: float
    softcap: float | None
    bits: torch.Tensor | None
    bias: View | None
    dropout: Dropout | None
    grad_gain: float | None


def scoring_of(problem: Problem) -> Scoring:
    batch, heads, q_len, _ = problem.query.shape
    _, kv_heads, k_len, _ = problem.key.shape
    sizes = (batch, heads, heads // kv_heads, q_len, k_len, *problem.band.bounds(q_len, k_len))
    return Scoring(
        Sizes(*sizes),
        float(problem.scale),
        None if problem.softcap is None else float(problem.softcap),
        None if problem.tiles is None else problem.tiles.bits,
        None if problem.bias is None else view(_readable_bias(problem.bias)),
        dropout_of(problem),
        grad_scores_gain(problem.query.dtype, problem.scale),
    )


def _readable_bias(bias: torch.Tensor) -> torch.Tensor:
    """`bias`, or a copy, whose rows are contiguous and, in a matrix, can be read 8 elements at a time."""
    rows, keys = bias.shape[2:]
    if keys == 1 or (rows == 1 and bias.stride(3) == 1):
        return bias
    strides = [stride for stride, size in zip(bias.stride()[:3], bias.shape, strict=False) if size > 1]
    if bias.stride(3) == 1 and bias.data_ptr() % 16 == 0 and not any([size % 8 for size in (keys, *strides)]):
        return bias
    for dim in range(3):
        bias = bias if bias.stride(dim) else bias.narrow(dim, 0, 1)
    copy = bias.new_empty((*bias.shape[:3], blocks_in(keys, 8) * 8))  # The padding is always masked.
    fold(bias, copy.narrow(3, 0, keys))
    return copy
