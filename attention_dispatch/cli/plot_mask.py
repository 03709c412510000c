"""`attention-dispatch plot-mask`: a picture of a mask and its tiles."""

import argparse

from attention_dispatch.cli.arguments import output_file
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS
from attention_dispatch.plotting.census import DEFAULT_LENGTH, EMPTY, FULL, PARTIAL, lengths, take_census
from attention_dispatch.plotting.expression import EXAMPLE, read_mask
from attention_dispatch.plotting.figure import draw, encode
from attention_dispatch.utils.files import write_atomically

_FORMATS = ("png", "svg", "pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mask", metavar="MASK", help=f"such as {EXAMPLE!r}, or a .pt file with a mask tensor")
    add("--q-len", type=int, help=f"default: the mask's own, or {DEFAULT_LENGTH}")
    add("--k-len", type=int, help="default: the mask's own, or as many as queries")
    add("--batch", type=int, default=0, help="the batch row to draw (default: 0)")
    add("--head", type=int, default=0, help="the head to draw (default: 0)")
    tile, default_tile = (TILE_ROWS, TILE_KEYS), f"default: the kernels' {TILE_ROWS} {TILE_KEYS}"
    add("--tile", type=int, nargs=2, default=tile, metavar=("QUERIES", "KEYS"), help=default_tile)
    add("--out", type=output_file, default="mask.png", help=".png, .svg or .pdf (default: mask.png)")


def main(args: argparse.Namespace) -> int:
    file_format = args.out.suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise InvalidArguments(f"--out {args.out} has no picture's ending; use .png, .svg or .pdf")
    mask = read_mask(args.mask)
    q_len, k_len = lengths(mask, args.q_len, args.k_len)
    census = take_census(mask, q_len, k_len, args.tile, args.batch, args.head)
    write_atomically(args.out, encode(draw(census, q_len, k_len, args.tile, args.mask), file_format))
    print(
        f"{q_len} x {k_len}: {census.count(EMPTY)} empty, {census.count(PARTIAL)} partial and "
        f"{census.count(FULL)} full tiles; {census.skipped:.1%} of work skipped. Wrote {args.out}"
    )
    return 0
