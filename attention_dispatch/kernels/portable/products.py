"""Matrix products of blocks. An operand is a tuple: the block itself, or its three parts from `split`."""

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.split import in_three
from attention_dispatch.kernels.views import Matrix, load_rows

# Three TF32 products have the accuracy of one in float32. Like SDPA, we ignore the matmul setting.
_PRECISION = tl.constexpr("tf32x3")


@triton.jit
def _load(
    source: Matrix,
    first: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    parts = (load_rows(source, first, ROWS, DIM, PADDED),)
    if SPLIT:
        middle = load_rows(
            Matrix(source.start + DIM, source.row_stride, source.length), first, ROWS, DIM, PADDED
        )
        low = load_rows(
            Matrix(source.start + 2 * DIM, source.row_stride, source.length), first, ROWS, DIM, PADDED
        )
        parts = (parts[0], middle, low)  # type: ignore[assignment]
    return parts


@triton.jit
def load_head_rows(source: Matrix, first: tl.tensor, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Queries or keys."""
    return _load(source, first, ROWS, CONFIG.head_dim, CONFIG.padded_head_dim, CONFIG.split)


@triton.jit
def load_value_rows(source: Matrix, first: tl.tensor, ROWS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Values, or the output's gradient."""
    return _load(source, first, ROWS, CONFIG.value_dim, CONFIG.padded_value_dim, CONFIG.split)


@triton.jit
def in_float32(operand: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    block = operand[0].to(tl.float32)
    if CONFIG.split:
        block += operand[1].to(tl.float32) + operand[2].to(tl.float32)
    return block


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
    return product


@triton.jit
def add_product(acc: tl.tensor, block: tl.tensor, b: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """`acc + block @ b`, where `block` is float32."""
    if CONFIG.split:
        # Triton would fold a plain sum into the last product, whose truncations would then mount up.
        acc = tl.fma(_product_of_parts(in_three(block), b), 1.0, acc)
    else:
        acc = tl.dot(block.to(b[0].dtype), b[0], acc, input_precision=_PRECISION)
    return acc
