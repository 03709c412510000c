"""The named workloads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.text import hyphenated, suggest


@dataclass(frozen=True)
class Workload:
    """`shape` is the query's. `mask` names one of `patterns.PATTERNS`.

    Providers get the mask as a bool tensor, or as `is_causal`, unless it is `structured`. SDPA always does.
    A `biased` call has a bias as large as its scores instead. An `everyday` one has inputs stored as
    (batch, length, heads, dim), as models make them, and is timed eagerly and in a CUDA graph.
    """

    name: str
    shape: tuple[int, int, int, int]
    kv_heads: int | None = None
    k_len: int | None = None
    mask: str | None = None
    structured: bool = False
    biased: bool = False
    value_dim: int | None = None
    dropout_p: float = 0.0
    dtype: str = "bfloat16"
    everyday: bool = False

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
        parts += [f"value dim {self.value_dim}"] if self.value_dim else []
        parts += ["full bias"] if self.biased else []
        parts += [f"dropout {self.dropout_p}"] if self.dropout_p else []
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
_everyday = partial(Workload, everyday=True)
_DECODE = (1, 32, 1, 128)
_EVERYDAY = [
    _everyday("decode-short", _DECODE, kv_heads=8, k_len=2048),
    _everyday("decode-masked", _DECODE, kv_heads=8, k_len=32768, mask="all-kept"),
    _everyday("decode-static", _DECODE, kv_heads=8, k_len=32768, mask="first-quarter"),
    _everyday("decode-batch", (8, 32, 1, 128), k_len=1000, mask="left-ragged"),
    _everyday("bert", (32, 12, 128, 64), mask="ragged", dropout_p=0.1),
    _everyday("minilm", (64, 12, 40, 32), mask="ragged", dtype="float16"),
    _everyday("temporal", (4096, 8, 16, 64), dtype="float16"),
    _everyday("vit", (256, 12, 197, 64)),
    _everyday("gpt2", (16, 12, 1024, 64), mask="causal"),
    _everyday("t5", (1, 64, 512, 64), biased=True),
    _everyday("sam", (1, 16, 4096, 80), biased=True),
    _everyday("sd15", (2, 8, 4096, 40), dtype="float16"),
    _everyday("sdxl-cross", (2, 10, 4096, 64), k_len=77, dtype="float16"),
    _everyday("mla", (1, 32, 4096, 192), value_dim=128, mask="causal"),
    _everyday("gemma-256", (2, 16, 4096, 256), kv_heads=8, mask="causal"),
    _everyday("gemma-512", (1, 8, 4096, 512), kv_heads=2, mask="causal"),
    _everyday("vae", (1, 1, 16384, 512)),
]
_CROSSOVER = [Workload(f"crossover-{n}", (1, 24, n, 128)) for n in (256, 512, 1024, 1536, 2048, 3072)]
_SMALL = [
    Workload("small-plain", (1, 4, 512, 64)),
    Workload("small-causal", (1, 4, 512, 64), kv_heads=2, mask="causal"),
    Workload("small-packed", (1, 4, 512, 64), mask="packed"),
]

GROUPS = {
    "main": _MAIN,
    "everyday": _EVERYDAY,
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
