"""One attention call, as the user made it and as every adapter receives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attention_dispatch.compat.torch_names import may_have_tangents
from attention_dispatch.compat.tracing import constant, in_torch_func
from attention_dispatch.masks.band import OPEN, Band
from attention_dispatch.masks.varlen import Alibi, Sequences

if TYPE_CHECKING:
    from attention_dispatch.masks.base import Mask


class Arguments(NamedTuple):
    """The arguments of `attention_dispatch` that say what to compute, unchecked and unchanged."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    score_mod: Callable[..., torch.Tensor] | None = None
    return_lse: bool = False


@dataclass(frozen=True)
class Request:
    """A checked call. Autocast has been applied, batch dimensions are flattened, and no dimension is empty.

    A key is visible when `band`, `structure` and `keep` all keep it. The sizes, `dtype`, `device` and
    `capability` are attributes too, and `qkv` is the three inputs.

    Attributes:
        query: (batch, heads, q_len, head_dim). The inputs share a dtype and a device, and may have any
            strides and offsets. `features` has `grad` if any input needs a gradient.
        key: (batch, kv_heads, k_len, head_dim). The feature is `gqa` if it has fewer heads than `query`.
        value: (batch, kv_heads, k_len, value_dim).
        scale: Never None. It may be zero or negative.
        band: Query `i` sees keys from `i + band.lower` to `i + band.upper`, and None leaves a side open. The
            feature is `causal` for `is_causal` alone, and else `band`.
        structure: The rest of a structured mask, whose `to_dense` gives its tensor. The feature is
            `structure`, with `deterministic` if a drop-in's call asks for that.
        keep: A 4-D bool mask, whose dimensions of size 1 broadcast. The feature is `keep`.
        bias: A float mask, likewise. The feature is `bias`, with `bias_grad` if it needs a gradient.
        dropout_p: As in the call. The feature is `dropout`.
        softcap: As in the call, and a feature of that name.
        sinks: Likewise.
        score_mod: Likewise.
        return_lse: Whether to return `Result(out, lse)`. The feature is `lse`.
        sm_margin: Multiprocessors to leave free for a ring's transfer. It may be ignored.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    band: Band = OPEN
    structure: "Mask | None" = None
    keep: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    score_mod: Callable[..., torch.Tensor] | None = None
    return_lse: bool = False
    sm_margin: int = 0  # Multiprocessors that a persistent kernel should leave to a transfer.

    @property
    def qkv(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def tensors(self) -> tuple[Any, ...]:
        """What may differ between calls that share a plan."""
        return self.query, self.key, self.value, self.structure, self.keep, self.bias, self.sinks

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.key.shape[1]

    @property
    def q_len(self) -> int:
        return self.query.shape[2]

    @property
    def k_len(self) -> int:
        return self.key.shape[2]

    @property
    def head_dim(self) -> int:
        return self.query.shape[3]

    @property
    def value_dim(self) -> int:
        return self.value.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def capability(self) -> tuple[int, int]:
        """The NVIDIA compute capability, and (0, 0) on any other device."""
        return capability_of(self.query.device.index) if self.query.is_cuda else (0, 0)

    @property
    def is_empty(self) -> bool:
        return self.query.numel() == 0 or self.value.numel() == 0

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and (
            self.query.requires_grad
            or self.key.requires_grad
            or self.value.requires_grad
            or (self.bias is not None and self.bias.requires_grad)
            or (self.sinks is not None and self.sinks.requires_grad)
            or in_torch_func()  # A tensor under vmap doesn't say.
        )

    @property
    def has_alibi(self) -> bool:
        """Whether `score_mod` is the ALiBi of `structure`, which then holds all that it reads."""
        return type(self.score_mod) is Alibi and self.score_mod.sequences is self.structure

    @property
    def is_deterministic(self) -> bool:
        """Whether this call asks it of its own backward, as a drop-in may."""
        return type(self.structure) is Sequences and self.structure.deterministic

    @property
    def features(self) -> frozenset[str]:
        """What the call asks beyond plain attention. An adapter declines any that it does not list."""
        asked = []
        if not self.band.is_open:
            asked.append("causal" if self.band.is_causal else "band")
        if self.structure is not None:
            asked.append("structure")
            if self.is_deterministic:
                asked.append("deterministic")
        if self.keep is not None:
            asked.append("keep")
        if self.bias is not None:
            asked.append("bias")
            if self.bias.requires_grad and torch.is_grad_enabled():
                asked.append("bias_grad")
        if self.dropout_p > 0:
            asked.append("dropout")
        if self.softcap is not None:
            asked.append("softcap")
        if self.sinks is not None:
            asked.append("sinks")
        if self.score_mod is not None:
            asked.append("score_mod")
        if self.return_lse:
            asked.append("lse")
        if self.query.shape[1] != self.key.shape[1]:
            asked.append("gqa")
        if self.needs_grad:
            asked.append("grad")
        return frozenset(asked)


class Result(NamedTuple):
    """`out` is (batch, heads, q_len, value_dim). `lse` is (batch, heads, q_len), in natural log.

    The log-sum-exp is float32 or wider, differentiable, and `-inf` for a row with no key.
    """

    out: torch.Tensor
    lse: torch.Tensor | None = None


# Takes a request's `tensors`, and returns the output and the log-sum-exp or None.
Attend = Callable[..., Any]
# Takes query, key, value, out, lse, grad_out and grad_lse. Returns three gradients, or None on failure.
Differentiate = Callable[..., Sequence[torch.Tensor] | None]


class Prepared(NamedTuple):
    """A built-in provider's plan for all calls of one signature. `launches` have a `name`.

    `strides` are those of every output, if it can promise them.
    """

    attend: Attend
    launches: Sequence[Any] = ()
    strides: tuple[int, ...] | None = None


Asked = TypeVar("Asked", contravariant=True)
Answered = TypeVar("Answered", covariant=True)


class Adapter(Protocol[Asked, Answered]):
    """A module or object that serves a provider. docs/writing-a-provider.md lists its optional attributes.

    It is an `Adapter[Request, Result]`, and its `LINEAR` is an `Adapter[LinearRequest, LinearResult]`.
    """

    def decline(self, request: Asked, options: Any, /) -> str | None:
        """Why it can't serve this call and what to do instead, or None. It launches nothing."""

    def run(self, request: Asked, options: Any, /) -> Answered:
        """Computes a call that `decline` has taken."""


# The reason for which a call moves on with no warning, whatever `fallback` is.
DEFERRED = "the call is shorter than min_seq"

_new, _set = object.__new__, object.__setattr__


def make_request(fields: dict[str, Any]) -> Request:
    """`Request(**fields)`, less the microseconds that a frozen dataclass takes to set every field."""
    if is_dynamo_compiling():
        return Request(**fields)
    request = _new(Request)
    _set(request, "__dict__", fields)
    return request


def without_unused_keys(request: Request) -> Request:
    """With zeros where a KV cache may hold anything: a weight of zero would not hide a NaN."""
    mask = request.structure
    if type(mask) is not Sequences or not mask.has_unused_keys:
        return request
    key, value = mask.cleared(request.key, request.value)
    return replace(request, key=key, value=value)


def is_transformed(request: Request) -> bool:
    """Whether the call is under torch.func or forward-mode differentiation, which need plain torch ops."""
    return in_torch_func() or (may_have_tangents() and has_tangent(*request.qkv, request.bias, request.sinks))


def has_tangent(*inputs: torch.Tensor | None) -> bool:
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs)


_generations: dict[int, int] = {}


def capability_of(index: int) -> tuple[int, int]:
    generation = _generation(index)
    return generation // 10, generation % 10


@constant
def _generation(index: int) -> int:
    """One number, since torch 2.11 can't compare a tuple that a trace took from outside."""
    if index not in _generations:
        major, minor = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(index)
        _generations[index] = 10 * major + minor
    return _generations[index]
