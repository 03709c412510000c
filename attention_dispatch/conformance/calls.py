"""A case, and the call that it makes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Concatenate, Literal, ParamSpec

import torch

from attention_dispatch import attention_dispatch


@dataclass
class CaseCall:
    """Normal random inputs, which a case's edits then change.

    `arguments` go to the provider. `keep`, `causal` and `meaning` say the same to the reference in its own
    terms, without any of the package's masks. `upstream` holds the gradients of the output and the LSE.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    generator: torch.Generator
    upstream: list[torch.Tensor] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    keep: torch.Tensor | None = None
    causal: bool = False
    meaning: dict[str, Any] = field(default_factory=dict)
    autocast: bool = False
    function: Callable[..., Any] = attention_dispatch
    edit_grad_out: Callable[[torch.Tensor], torch.Tensor] = lambda grad_out: grad_out

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def q_len(self) -> int:
        return self.query.shape[-2]

    @property
    def k_len(self) -> int:
        return self.key.shape[-2]

    @property
    def qkv(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.value.shape[-1]

    def visible(self, rows: torch.Tensor | None = None) -> torch.Tensor | None:
        """Which keys these rows see, by default all rows. None stands for every key."""
        rows = self.indices()[0][:, 0] if rows is None else rows
        keep = self.keep if self.keep is None or self.keep.shape[-2] == 1 else self.keep[..., rows, :]
        if not self.causal:
            return keep
        earlier = self.indices()[1] <= rows[:, None]
        return earlier if keep is None else keep & earlier

    def indices(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Query indices as a column, and key indices as a row."""
        rows, keys = (torch.arange(length, device=self.device) for length in (self.q_len, self.k_len))
        return rows[:, None], keys[None, :]

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=self.value.dtype)

    def map_qkv(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.query, self.key, self.value = change(self.query), change(self.key), change(self.value)

    def hide(self, keep: torch.Tensor, attn_mask: object = None) -> None:
        """Passes `attn_mask`, which should keep what `keep` does. By default it is a copy of `keep`."""
        self.arguments["attn_mask"] = keep.clone() if attn_mask is None else attn_mask
        self.keep = keep

    def add_bias(self, bias: torch.Tensor) -> None:
        self.arguments["attn_mask"] = self.meaning["bias"] = bias


Edit = Callable[[CaseCall], None]
Parameters = ParamSpec("Parameters")


def parametrised(edit: Callable[Concatenate[CaseCall, Parameters], None]) -> Callable[Parameters, Edit]:
    """An edit that a case names with its parameters, as in `window(100)`, and that gets its call later."""
    return lambda *args, **kwargs: lambda call: edit(call, *args, **kwargs)


@dataclass(frozen=True)
class Case:
    """`shape` is the query's. `family` groups the cases whose kernels a compiling provider can share.

    `gradients` compares them with the reference ("right"), or only asks that they be "finite" where the
    problem is too ill-conditioned. `cancelling` names those that even an exact kernel loses to cancellation
    in 16 bits, and `slack` widens its other bounds. `saturating` names those that no kernel can get, as they
    hang on how far a weight is from 1. `procedure` takes the place of `procedures.compare`.
    """

    name: str
    family: str
    edits: tuple[Edit, ...] = ()
    shape: tuple[int, int, int, int] = (2, 4, 333, 128)  # Two whole tiles of 128, and a part of one.
    kv_heads: int | None = None
    k_len: int | None = None
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    gradients: Literal["right", "finite"] | None = None
    lse: bool = False
    lossy_bound: float = 0.05
    slack: float = 1
    cancelling: tuple[str, ...] = ()
    saturating: tuple[str, ...] = ()
    procedure: Callable[[Any], Iterable[dict[str, float]]] | None = None
    # The first call makes a plan, and the next ones follow it.
    rounds: int = 3
    huge: bool = False
    needs_gpu: bool = False

    @property
    def variant(self) -> tuple[object, ...]:
        return self.family, self.dtype, self.shape[3], self.gradients is not None, self.huge

    def build(self, device: torch.device, seed: int = 0) -> CaseCall:
        batch, heads, q_len, head_dim = self.shape
        keys = (batch, self.kv_heads or heads, self.k_len or q_len)
        generator = torch.Generator(device).manual_seed(seed)
        query, key, value = (
            torch.randn(shape, generator=generator, device=device, dtype=self.dtype)
            for shape in (self.shape, (*keys, head_dim), (*keys, self.value_dim or head_dim))
        )
        call = CaseCall(query, key, value, generator)
        if self.kv_heads:
            call.arguments["enable_gqa"] = True
        for edit in self.edits:
            edit(call)
        if self.gradients:
            call.upstream = [call.edit_grad_out(call.normal(*call.out_shape))]
            call.upstream += [call.normal(*call.out_shape[:-1]).float()] if self.lse else []
        return call
