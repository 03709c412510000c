"""A request's masks as a `BlockMask`.

torch's `create_block_mask` takes quadratic memory, or else a second compilation for each kind of mask.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attention_dispatch.backends.lowering.flex_mods import mask_mod
from attention_dispatch.compat.torch_names import dispatch_mode_count
from attention_dispatch.masks.band import OPEN, Band
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.tensors import is_capturing
from attention_dispatch.request import Request

BLOCK = 128  # Every tile size of flex's kernels divides it.
_CHUNK_SCORES = 2**27

# Which blocks hold some visible score, and which only visible ones. They broadcast to 4-D.
Census = tuple[Tensor, Tensor]


def block_mask(request: Request, fused: bool) -> BlockMask | None:
    band, structure = request.band, request.structure
    if band.is_open and request.keep is None:
        if structure is None:
            return None
        # Unfused, flex asks only `mask_mod`, and so would keep the blocks that the lists leave out.
        if fused and isinstance(structure, FlexBlocks) and _is_usable(structure.block_mask, request):
            return structure.block_mask
    if torch.compiler.is_compiling() or not _is_lasting(request):
        return _build(request)
    stream = torch.cuda.current_stream(request.device) if request.query.is_cuda else None
    sizes = request.batch, request.heads, request.q_len, request.k_len
    setting = band, sizes, stream, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    slot = _band_slot(setting) if structure is None else structure.cache.setdefault("flex", [])
    for last_setting, last in slot[:1]:
        if last_setting == setting:
            return last
    built = _build(request)
    slot[:] = [(setting, built)]
    return built


@lru_cache(maxsize=32)
def _band_slot(setting: object) -> list[tuple[object, BlockMask]]:
    return []


def _is_lasting(request: Request) -> bool:
    """The caller may edit a tensor, and what a CUDA graph captures or a mode fakes holds nothing yet."""
    mask = request.structure
    if request.keep is not None or isinstance(mask, FlexBlocks) or not (mask is None or mask.is_fixed):
        return False
    return not (is_capturing() or dispatch_mode_count())


def _is_usable(given: BlockMask, request: Request) -> bool:
    whole_tiles = given.BLOCK_SIZE[0] % BLOCK == 0 and given.BLOCK_SIZE[1] % BLOCK == 0
    has_backward = given.q_indices is not None or not torch.is_grad_enabled()
    return whole_tiles and has_backward and given.kv_indices.device == request.device


def _build(request: Request) -> BlockMask:
    some, every = _band_census(request.band, request.q_len, request.k_len, request.device)
    parts = [] if request.keep is None else [_census(request.keep)]
    if request.structure is not None:
        parts.append(_structure_census(request))
    for part_some, part_every in parts:
        some, every = some & part_some, every & part_every
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod(request),
        seq_lengths=(request.q_len, request.k_len),
        compute_q_blocks=torch.is_grad_enabled(),
    )


def _band_census(band: Band, q_len: int, k_len: int, device: torch.device) -> Census:
    lower, upper = band.bounds(q_len, k_len)
    rows = torch.arange(0, q_len, BLOCK, device=device)[None, None, :, None]
    keys = torch.arange(0, k_len, BLOCK, device=device)
    least, most = keys - rows - (BLOCK - 1), keys - rows + (BLOCK - 1)
    whole = (rows + BLOCK <= q_len) & (keys + BLOCK <= k_len)  # flex counts a ragged block as partial.
    return (most >= lower) & (least <= upper), (least >= lower) & (most <= upper) & whole


def _structure_census(request: Request) -> Census:
    structure, q_len, k_len = request.structure, request.q_len, request.k_len
    assert structure is not None
    sizes = request.batch, request.heads, q_len, k_len
    step = BLOCK * max(1, _CHUNK_SCORES // (BLOCK * structure.batch * structure.heads * k_len))
    chunks = []
    for start in range(0, q_len, step):
        keep = visible(OPEN, structure, None, *sizes, request.device, slice(start, start + step))
        assert keep is not None
        chunks.append(_census(keep.expand(-1, -1, min(step, q_len - start), -1)))
    return torch.cat([some for some, _ in chunks], 2), torch.cat([every for _, every in chunks], 2)


def _census(keep: Tensor) -> Census:
    rows, keys = (1 if size == 1 else BLOCK for size in keep.shape[2:])
    padding = 0, -keep.shape[3] % keys, 0, -keep.shape[2] % rows
    blocks = F.pad(keep, padding).unflatten(3, (-1, keys)).unflatten(2, (-1, rows))
    return blocks.any((3, 5)), blocks.all((3, 5))


def _listed(table: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row holds, and their columns first."""
    order = table.to(torch.int8).argsort(dim=3, descending=True, stable=True)
    return table.sum(3, dtype=torch.int32), order.to(torch.int32, memory_format=torch.contiguous_format)
