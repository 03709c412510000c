"""Matrix products of blocks of rows.

An operand is a tuple: the block itself; or its leading columns and a narrower tail, which spares an odd head
size most of its padding; or its three parts from `split`. An accumulator is one of the first two.
"""

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.split import in_three
from attention_dispatch.kernels.views import Matrix, load_rows, store_rows, zeros

# Three TF32 products have the accuracy of one in float32. Like SDPA, we ignore the matmul setting.
_PRECISION = tl.constexpr("tf32x3")


@triton.jit
def _from_column(source: Matrix, COLUMN: tl.constexpr) -> Matrix:
    return Matrix(source.start + COLUMN, source.row_stride, source.length)


@triton.jit
def _load(
    source: Matrix,
    first: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    parts: tl.tuple = (load_rows(source, first, ROWS, WIDTH if TAIL else DIM, WIDTH),)
    if TAIL:
        parts = (parts[0], load_rows(_from_column(source, WIDTH), first, ROWS, DIM - WIDTH, TAIL))
    if SPLIT:
        middle = load_rows(_from_column(source, DIM), first, ROWS, DIM, WIDTH)
        parts = (parts[0], middle, load_rows(_from_column(source, 2 * DIM), first, ROWS, DIM, WIDTH))
    return parts


@triton.jit
def load_head_rows(source: Matrix, first: tl.tensor, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Queries or keys."""
    return _load(source, first, ROWS, CONFIG.head_dim, CONFIG.head_width, CONFIG.head_tail, CONFIG.split)


@triton.jit
def load_value_rows(source: Matrix, first: tl.tensor, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Values, or the output's gradient."""
    return _load(source, first, ROWS, CONFIG.value_dim, CONFIG.value_width, CONFIG.value_tail, CONFIG.split)


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    return (zeros(ROWS, WIDTH), zeros(ROWS, TAIL)) if TAIL else (zeros(ROWS, WIDTH),)


@triton.jit
def head_zeros(ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    return _zeros(ROWS, CONFIG.head_width, CONFIG.head_tail)


@triton.jit
def value_zeros(ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    return _zeros(ROWS, CONFIG.value_width, CONFIG.value_tail)


@triton.jit
def scaled(acc: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return (acc[0] * factor, acc[1] * factor) if len(acc) == 2 else (acc[0] * factor,)


@triton.jit
def store(target: Matrix, first: tl.tensor, acc: tl.tuple, DIM: tl.constexpr) -> None:
    WIDTH: tl.constexpr = acc[0].shape[1]
    store_rows(target, first, acc[0], WIDTH if len(acc) == 2 else DIM)
    if len(acc) == 2:
        store_rows(_from_column(target, WIDTH), first, acc[1], DIM - WIDTH)


@triton.jit
def row_products(source: Matrix, first: tl.tensor, operand: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Each row of `source`, which is as wide as the values and not split, times that of `operand`."""
    ROWS: tl.constexpr = operand[0].shape[0]
    rows = _load(source, first, ROWS, CONFIG.value_dim, CONFIG.value_width, CONFIG.value_tail, False)
    leading = operand[0].to(tl.float32)
    if CONFIG.split:
        leading += operand[1].to(tl.float32) + operand[2].to(tl.float32)
    sums = tl.sum(rows[0].to(tl.float32) * leading, 1)
    if len(rows) == 2:
        sums += tl.sum(rows[1].to(tl.float32) * operand[1].to(tl.float32), 1)
    return sums


@triton.jit
def _product_of_parts(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The six terms that float32 can tell. Tensor cores truncate as they add, so small ones go first."""
    product = tl.dot(a[0], b[2], tl.dot(a[2], b[0], tl.dot(a[1], b[1])))
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], product)))


@triton.jit
def times_transposed(a: tl.tuple, b: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.split:
        product = _product_of_parts(a, (tl.trans(b[0]), tl.trans(b[1]), tl.trans(b[2])))
    else:
        product = tl.dot(a[0], tl.trans(b[0]), input_precision=_PRECISION)
    if len(a) == 2:
        product = tl.dot(a[1], tl.trans(b[1]), product)
    return product


@triton.jit
def add_product(acc: tl.tuple, block: tl.tensor, b: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """`acc + block @ b`, where `block` is float32, or already rounded for a `b` that is not split."""
    if CONFIG.split:
        # Triton would fold a plain sum into the last product, whose truncations would then mount up.
        leading = tl.fma(_product_of_parts(in_three(block), b), 1.0, acc[0])
    else:
        block = block.to(b[0].dtype)
        leading = tl.dot(block, b[0], acc[0], input_precision=_PRECISION)
    return (leading, tl.dot(block, b[1], acc[1])) if len(b) == 2 else (leading,)
