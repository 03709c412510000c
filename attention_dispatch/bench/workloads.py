"""The named workloads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.text import hyphenated, suggest


@dataclass(frozen=True)
class Workload:
    """`shape` is the query's. `mask` names one of `patterns.PATTERNS`.

    Providers get the mask as a bool tensor, or as `is_causal`, unless it is `structured`. SDPA always does.
    """

    name: str
    shape: tuple[int, int, int, int]
    kv_heads: int | None = None
    k_len: int | None = None
    mask: str | None = None
    structured: bool = False

    @property
    def key_shape(self) -> tuple[int, int, int, int]:
        batch, heads, q_len, head_dim = self.shape
        return batch, self.kv_heads or heads, self.k_len or q_len, head_dim

    def __str__(self) -> str:
        parts = [str(self.shape)]
        if self.key_shape != self.shape:
            parts.append(f"keys {self.key_shape}")
        if self.mask == "causal" and not self.structured:
            parts.append("is_causal")
        elif self.mask:
            parts.append(f"{'structured' if self.structured else 'dense'} {self.mask} mask")
        return ", ".join(parts)


_FLUX = Workload("flux", (1, 24, 4608, 128))
_SHORTER_FLUX = [Workload(f"flux-{n}", (1, 24, n, 128)) for n in (4224, 4352, 4416, 4480, 4544)]
_SPARSE = [
    Workload("short-causal", (8, 16, 1024, 128), mask="causal"),
    Workload("packed", (1, 32, 8192, 128), mask="packed"),
    Workload("window", (1, 32, 8192, 128), mask="window"),
]
_PADDED = [
    replace(_FLUX, name="flux-masked", mask="hole"),
    Workload("padded", (8, 16, 4096, 128), mask="padded"),
    Workload("causal-padded", (4, 32, 4096, 128), mask="causal-padded"),
]
_STRUCTURED, _STRUCTURED_PADDED = (
    [replace(one, name=f"{one.name}-structured", structured=True) for one in group]
    for group in (_SPARSE, _PADDED)
)
_MAIN = [
    _FLUX,
    Workload("flux-ragged", (1, 24, 4173, 128)),
    Workload("wan", (1, 12, 32760, 128)),
    Workload("dim64", (2, 48, 4096, 64)),
    Workload("llama", (2, 32, 8192, 128), kv_heads=8, mask="causal"),
    *_PADDED,
    *_SPARSE,
    Workload("decode", (8, 32, 1, 128), kv_heads=8, k_len=4096),
    Workload("length-128", (8, 16, 128, 128)),
]
_CROSSOVER = [Workload(f"crossover-{n}", (1, 24, n, 128)) for n in (256, 512, 1024, 1536, 2048, 3072)]
_SMALL = [
    Workload("small-plain", (1, 4, 512, 64)),
    Workload("small-causal", (1, 4, 512, 64), kv_heads=2, mask="causal"),
    Workload("small-packed", (1, 4, 512, 64), mask="packed"),
]

GROUPS = {
    "main": _MAIN,
    "structured": _STRUCTURED,
    "structured-padded": _STRUCTURED_PADDED,
    "flux-lengths": [*_SHORTER_FLUX, _FLUX],
    "crossover": _CROSSOVER,
    "all": [*_MAIN, *_STRUCTURED, *_STRUCTURED_PADDED, *_SHORTER_FLUX],
    "small": _SMALL,
}
WORKLOADS = {one.name: one for group in GROUPS.values() for one in group}


def named(names: Iterable[str]) -> list[Workload]:
    """The workloads that these names of workloads and groups stand for, each once."""
    choices = {name: [one] for name, one in WORKLOADS.items()} | GROUPS
    chosen = []
    for name in names:
        cleaned = hyphenated(name)
        if cleaned not in choices:
            raise InvalidArguments(f"no workload is named {name!r}; {suggest(cleaned, choices)}")
        chosen += choices[cleaned]
    return list(dict.fromkeys(chosen))
