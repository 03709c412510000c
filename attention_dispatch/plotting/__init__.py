"""Pictures of masks. matplotlib is imported only when one is drawn."""

from attention_dispatch.plotting.figure import paint as paint
from attention_dispatch.plotting.figure import plot_mask

__all__ = ["plot_mask"]
