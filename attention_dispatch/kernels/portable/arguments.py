"""A `Problem` as kernel arguments: `Config` is compiled in, and `Scoring` is read at run time."""

from typing import NamedTuple

import torch

from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.portable.dropout import Dropout, dropout_of
from attention_dispatch.kernels.portable.fold import fold
from attention_dispatch.kernels.portable.tiling import Tiling, blocks_in, splits, widths
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.regimes import SHORT, compact
from attention_dispatch.kernels.runtime.signature import Int32
from attention_dispatch.kernels.tiles.storage import KeyTiles
from attention_dispatch.kernels.views import View, is_aligned_matrix, view
from attention_dispatch.masks.tensors import hiding_bias


class Config(NamedTuple):
    """A kernel works on `rows` queries by `keys` keys at a time.

    A head is held as a block of its `width` and one of its `tail`, if that is not 0. A mask that is
    `aligned` is a matrix that loads 16 bytes at a time. A bias at or under `hiding` hides its key.
    """

    rows: int
    keys: int
    stages: int
    once: bool
    head_dim: int
    head_width: int
    head_tail: int
    value_dim: int
    value_width: int
    value_tail: int
    split: bool
    bits_by_row: bool
    keep_by_row: bool
    keep_aligned: bool
    bias_by_row: bool
    bias_by_key: bool
    bias_aligned: bool
    hiding: float
    late_scale: bool  # Scores stay unscaled until the exponential, where the product costs nothing.
    replay_unit: float


def config_of(problem: Problem, tiling: Tiling, aligned: bool = True) -> Config:
    """Without `aligned`, masks are read an element at a time."""
    query, head_dim, value_dim = problem.query, problem.query.shape[3], problem.value.shape[3]
    keep, bias = (None if x is None else compact(x) for x in (problem.keep, problem.bias))
    return Config(
        *(tiling.rows, tiling.keys, tiling.stages, tiling.once),
        *(head_dim, *widths(head_dim, query), value_dim, *widths(value_dim, query)),
        split=splits(problem),
        bits_by_row=not isinstance(problem.tiles, KeyTiles),
        keep_by_row=keep is not None and keep.shape[2] > 1,
        keep_aligned=aligned and keep is not None and is_aligned_matrix(keep),
        bias_by_row=bias is not None and bias.shape[2] > 1,
        bias_by_key=bias is not None and bias.shape[3] > 1,
        bias_aligned=aligned and bias is not None and (is_aligned_matrix(bias) or _is_copied(problem, bias)),
        hiding=0.0 if bias is None else hiding_bias(bias.dtype),
        # Only a positive scale, and one that survives as a float32, keeps a hidden score at -inf.
        late_scale=problem.scale > 1e-30
        and problem.softcap is None
        and bias is None
        and problem.slopes is None,
        replay_unit=replay_unit(query.dtype),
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
    keep: View | None
    bias: View | None
    dropout: Dropout | None
    grad_gain: float | None
    spans: View | None
    slopes: View | None
    ends: torch.Tensor | None


def scoring_of(problem: Problem, aligned: bool = True) -> Scoring:
    batch, heads, q_len, _ = problem.query.shape
    _, kv_heads, k_len, _ = problem.key.shape
    sizes = (batch, heads, heads // kv_heads, q_len, k_len, *problem.band.bounds(q_len, k_len))
    return Scoring(
        Sizes(*sizes),
        float(problem.scale),
        None if problem.softcap is None else float(problem.softcap),
        None if problem.tiles is None else problem.tiles.bits,
        None if problem.keep is None else view(problem.keep),
        None if problem.bias is None else view(_readable_bias(problem, compact(problem.bias), aligned)),
        dropout_of(problem),
        grad_scores_gain(problem.query.dtype, problem.scale),
        None if problem.spans is None else view(problem.spans),
        None if problem.slopes is None else view(problem.slopes),
        problem.ends,
    )


def _is_copied(problem: Problem, bias: torch.Tensor) -> bool:
    """Whether this matrix gets aligned rows. On short ones, a launch would cost more than narrow loads."""
    rows, keys = bias.shape[2:]
    if rows == 1 or keys == 1:
        return False
    return problem.tiles is not None or not (bias.stride(3) == 1 and keys <= SHORT)


def _readable_bias(problem: Problem, bias: torch.Tensor, aligned: bool) -> torch.Tensor:
    """`bias`, or a copy, whose keys are adjacent."""
    keys = bias.shape[3]
    needs_padding = aligned and not is_aligned_matrix(bias) and _is_copied(problem, bias)
    if keys == 1 or (bias.stride(3) == 1 and not needs_padding):
        return bias
    copy = bias.new_empty((*bias.shape[:3], blocks_in(keys, 8) * 8))  # The padding is always masked.
    fold(bias, copy.narrow(3, 0, keys))
    return copy
