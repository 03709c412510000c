"""What a ring rank sends and receives at each step. At step `s`, rank `r` has the keys of `r - s`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attention_dispatch.parallel.comm.group import Group, Transfer
from attention_dispatch.parallel.comm.wire import Bundle, bundle_of


class Hop(NamedTuple):
    """One transfer for each of the `incoming` bundles, with the bytes to and from each rank in `sizes`."""

    incoming: list[Bundle]
    sizes: list[tuple[list[int], list[int]]]
    sends: bool

    def start(self, group: Group, buffers: Sequence[Tensor]) -> list[Transfer]:
        pairs = zip(buffers, self.sizes, strict=True)
        return [group.start(buffer if self.sends else buffer[:0], *sizes) for buffer, sizes in pairs]


class Traffic(NamedTuple):
    """All ranks take these `steps`. After the first, one hop brings keys and one returns gradients."""

    steps: list[int]
    keys: dict[int, Hop]
    gradients: dict[int, Hop]
    own: list[Bundle]


def bundled(group: Group, pair: Sequence[Any]) -> list[Sequence[Any]]:
    """A key and value travel as one, in half the transfers. Between two ranks that isn't worth a copy."""
    return [pair] if group.size > 2 else [pair[:1], pair[1:]]


def plan_traffic(
    group: Group,
    steps: list[int],
    busy: Sequence[Sequence[int]],
    k_lens: list[int],
    key: Tensor,
    value: Tensor,
) -> Traffic:
    """`busy[rank][step]` says whether that rank has work at that step. If not, it is sent nothing."""
    rank, size = group.rank, group.size

    def bundles(k_len: int) -> list[Bundle]:
        shapes = tuple((*x.shape[:2], k_len, x.shape[3]) for x in (key, value))
        return [bundle_of(tuple(together), key.dtype) for together in bundled(group, shapes)]

    def only(peer: int, bundle: Bundle) -> list[int]:
        return [bundle.nbytes if each == peer else 0 for each in range(size)]

    def hop(to: int, sent_len: int, sender: int, received_len: int) -> Hop:
        pairs = zip(bundles(sent_len), incoming := bundles(received_len), strict=True)
        sizes = [(only(to, sent), only(sender, received)) for sent, received in pairs]
        return Hop(incoming, sizes, sent_len > 0)

    traffic = Traffic(steps, {}, {}, bundles(k_lens[rank]))
    for step in steps[1:]:
        reader, source = (rank + step) % size, (rank - step) % size
        lent, borrowed = k_lens[rank] * busy[reader][step], k_lens[source] * busy[rank][step]
        traffic.keys[step] = hop(reader, lent, source, borrowed)
        traffic.gradients[step] = hop(source, borrowed, reader, lent)
    return traffic
