"""Not attention, but DINOv2 imports these in one statement with `fmha`, and would lose that without them."""

from collections.abc import Sequence

from torch import Tensor

from attention_dispatch.drop_in.autocast import joined
from attention_dispatch.drop_in.missing import missing_names

__getattr__ = missing_names("xformers.ops.indexing")


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds `alpha * scaling * source` to the rows `index` of `input`: in place, as in xformers."""
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, end to end in one vector."""
    return joined([x.index_select(0, rows).flatten() for x, rows in zip(sources, indices, strict=True)])
