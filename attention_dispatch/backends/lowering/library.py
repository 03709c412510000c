"""The adapter that outside libraries share: it plans a route from what the library can do, and follows it."""

import importlib.metadata
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attention_dispatch.backends.lowering import additive, bands, lse, opaque, packing, streams
from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall
from attention_dispatch.backends.lowering.features import in_words, wrong_dtype
from attention_dispatch.backends.lowering.packing import Labels
from attention_dispatch.backends.lowering.sequences import without_unused_tokens
from attention_dispatch.backends.lowering.tensors import (
    HALF,
    MAX_GRID,
    align_gradient,
    round_up,
    to_library,
    with_positive_scale,
)
from attention_dispatch.compat.torch_names import exclude_dispatch_key
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.masks.band import OPEN
from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request, Result, without_unused_keys

_MASK_FEATURES = frozenset({"causal", "band", "structure", "keep"})
_FIX = "use provider 'auto'"


class Library:
    """A subclass says what its kernels do by themselves, and makes one `LibraryCall` to it in `attend`."""

    KERNEL_FEATURES: frozenset[str]
    INSTALL: str
    DTYPES: tuple[torch.dtype, ...] = HALF
    MAX_HEAD_DIM = 256
    HEAD_DIM_STEP = 8
    TRACEABLE = False  # Dynamo can trace the library's batched function, backward included.
    READS_LENGTHS_ON_HOST = False

    module: Any  # Set by `version`.

    def __init__(self, name: str) -> None:
        self.name = name
        self.option_names = tuple(self.Options.model_fields) if hasattr(self, "Options") else ()
        served = {"gqa", "causal", "structure", "keep"}
        served |= {"band"} if "window" in self.KERNEL_FEATURES else set()
        served |= {"sinks"} if "lse" in self.KERNEL_FEATURES else set()
        asked = {"bias", "bias_grad", "dropout", "softcap", "sinks", "lse", "grad"}
        self.FEATURES = frozenset(served | (self.KERNEL_FEATURES & asked))
        opaque.runners[name] = self._run_compiled

    def version(self) -> str:
        """Imports the library and notes what this build of it has. It runs before any other method."""
        raise NotImplementedError

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        raise NotImplementedError

    def functions(self, options: Any) -> Any:
        return self.module

    def head_sizes(self, request: Request) -> tuple[int, int]:
        """What the head sizes of query and value are padded to."""
        size = round_up(max(request.head_dim, request.value_dim), self.HEAD_DIM_STEP)
        return size, size

    def kernel_features(self, request: Request) -> frozenset[str]:
        """`KERNEL_FEATURES`, less what this build, GPU or combination of arguments rules out."""
        return self.KERNEL_FEATURES

    def own_decline(self, request: Request) -> str | None:
        """Any reason to decline that is the library's own."""
        return None if request.capability >= (8, 0) else wrong_gpu(request, "Ampere or newer")

    def uses_default_stream(self, request: Request, options: Any) -> bool:
        """Whether the library launches this call on the default stream, whichever is current."""
        return False

    def decline(self, request: Request, options: Any) -> str | None:
        if reason := self.own_decline(request) or wrong_dtype(request.dtype, self.DTYPES):
            return reason
        if max(request.head_dim, request.value_dim) > self.MAX_HEAD_DIM:
            sizes = f"query has head size {request.head_dim}, value {request.value_dim}"
            return f"{sizes}; the limit is {self.MAX_HEAD_DIM}, so {_FIX}"
        if request.dropout_p >= 1:
            return f"dropout_p is 1; pass less, or {_FIX}"
        features, built_in = request.features, self.kernel_features(request)
        route, needed = _route(request, built_in)
        missing = (needed | _needs(features, built_in)) - built_in
        if missing:
            return f"can't honour {in_words(missing)}; {_FIX}"
        if request.bias is not None and request.bias.dtype != request.dtype:
            return f"attn_mask is {request.bias.dtype}, and would be rounded; cast it to {request.dtype}"
        if not torch.compiler.is_compiling():
            return self._uncapturable(request, route == "packed", options)
        if features & {"dropout", "bias_grad"} and not self._traces(request, route):
            return f"can't compile dropout or a gradient for the mask; {_FIX}"
        if exclude_dispatch_key is None and "grad" in features and not self._traces(request, route):
            return f"can't compile its backward on this release of torch; {_FIX}"
        return None

    def _uncapturable(self, request: Request, packed: bool, options: Any) -> str | None:
        if packed:
            cause = "packing reads the mask on the host"
        elif self.READS_LENGTHS_ON_HOST:
            cause = "it reads the lengths on the host"
        elif self.uses_default_stream(request, options):
            cause = "its kernels launch on the default stream"
        else:
            return None
        capturing = torch.cuda.is_current_stream_capturing()
        return f"{cause}, which a CUDA graph can't capture; {_FIX}" if capturing else None

    def run(self, request: Request, options: Any) -> Result:
        route, _ = _route(request, self.kernel_features(request))
        request = without_unused_tokens(request) if route == "additive" else without_unused_keys(request)
        labels = None
        if route == "packed":
            labels = packing.labels(request)
            request = replace(request, structure=None, keep=None)
        elif route == "additive":
            sizes = request.batch, request.heads, request.q_len, request.k_len
            keep = visible(request.band, request.structure, request.keep, *sizes, request.device)
            request = replace(request, band=OPEN, structure=None, keep=keep)
        if not torch.compiler.is_compiling():
            return self._run_lowered(request, labels, options)
        if self._traces(request, route):
            return self._lower(request, labels, options)
        values = {name: getattr(options, name) for name in self.option_names}
        return opaque.run(self.name, request, labels, values)

    def _traces(self, request: Request, route: str) -> bool:
        lse_grad = request.needs_grad and (request.return_lse or request.sinks is not None)
        return self.TRACEABLE and route == "band" and not lse_grad

    def _run_compiled(self, request: Request, labels: Labels | None, values: dict[str, Any]) -> Result:
        options = self.Options.model_construct(**values) if hasattr(self, "Options") else None
        # `decline` ran when the graph was traced, and could not know of a later capture.
        if reason := self._uncapturable(request, labels is not None, options):
            raise UnsupportedCall(f"{self.name!r} can't run this compiled call: {reason}")
        return self._run_lowered(request, labels, options)

    def _run_lowered(self, request: Request, labels: Labels | None, options: Any) -> Result:
        # Triton launches on the current device, and Sage changes it.
        with torch.cuda.device_of(request.query):
            return self._lower(request, labels, options)

    def _lower(self, request: Request, labels: Labels | None, options: Any) -> Result:
        built_in = self.kernel_features(request)
        (query, scale), sinks = with_positive_scale(request.query, request.scale), request.sinks
        folds_sinks = sinks is not None and "sinks" not in built_in
        head_dim, value_dim = self.head_sizes(request)
        call = LibraryCall(
            to_library(query, head_dim),
            to_library(request.key, head_dim),
            to_library(request.value, value_dim),
            scale,
            dropout_p=request.dropout_p,
            softcap=request.softcap,
            sinks=None if sinks is None or folds_sinks else sinks.float().contiguous(),
            want_lse=request.return_lse or folds_sinks,
        )
        attend: Attend = partial(self._attend, options, "varlen" in built_in)
        if self.uses_default_stream(request, options):
            attend = partial(streams.on_default_stream, attend)
        if call.want_lse and request.needs_grad and "lse_grad" not in built_in:
            attend = partial(lse.with_lse_gradient, attend)

        if labels is not None:
            out_blhd, logs = packing.attend_packed(attend, call, labels, request.band)
        elif request.keep is not None or request.bias is not None:
            out_blhd, logs = additive.attend_additive(attend, call, request.keep, request.bias)
        else:
            out_blhd, logs = bands.attend_band(attend, call, request.band)

        if value_dim != request.value_dim:
            out_blhd = out_blhd[..., : request.value_dim].contiguous()
        if sinks is not None and logs is not None:
            if folds_sinks:
                out_blhd, logs = lse.fold_sinks(out_blhd, logs, sinks)
            else:  # Rows with no key never reached the library.
                logs = torch.where(logs == -math.inf, sinks.float()[:, None], logs)
        return Result(out_blhd.transpose(1, 2), logs if request.return_lse else None)

    def _attend(self, options: Any, has_varlen: bool, call: LibraryCall) -> Answer:
        if call.sequences is not None and not has_varlen:
            return packing.one_at_a_time(partial(self._attend, options, True), call)
        limit = max(1, MAX_GRID // call.query.shape[-2])
        if call.sequences is None and call.query.shape[0] > limit:
            return _in_batches(partial(self._attend, options, True), call, limit)
        out, logs = self.attend(call, options)
        align_gradient(out)
        return out, logs if call.want_lse else None


def installed_version(distribution: str) -> str:
    """A build that is only on the import path has no metadata, and works all the same."""
    return next((found.version for found in importlib.metadata.distributions(name=distribution)), "unknown")


def wrong_gpu(request: Request, wanted: str) -> str:
    major, minor = request.capability
    where = f"a GPU of compute capability {major}.{minor}" if major else str(request.device.type)
    return f"query is on {where}; use an NVIDIA GPU, {wanted}"


def _route(request: Request, built_in: frozenset[str]) -> tuple[str, set[str]]:
    """The fastest way to give the library the mask, and the features that it takes."""
    tensor = "additive", {"keep" if request.bias is None else "bias"}
    if request.structure is None and request.keep is None and request.bias is None:
        route = "band", bands.needs(request.band, request.q_len, request.k_len)
    elif packing.packable(request) and ("varlen" in built_in or "keep" not in built_in):
        route = "packed", packing.needs(request)
    else:
        return tensor
    return tensor if "keep" in built_in and route[1] - built_in else route


def _needs(features: frozenset[str], built_in: frozenset[str]) -> set[str]:
    """What the call needs of the kernel, masks aside. A feature unknown here stays, and so is declined."""
    needed = set(features - _MASK_FEATURES - {"gqa"})
    if "sinks" in needed and "sinks" not in built_in and "lse" in built_in:
        needed = (needed - {"sinks"}) | {"lse"}
    # `with_lse_gradient` supplies it, but only for plain scores.
    if "lse" in needed and "grad" in needed and needed & {"softcap", "bias"}:
        needed.add("lse_grad")
    return needed


def _in_batches(attend: Attend, call: LibraryCall, size: int) -> Answer:
    answers = []
    for start in range(0, call.query.shape[0], size):
        query, key, value = (x[start : start + size] for x in call.qkv)
        bias = call.bias if call.bias is None or call.bias.shape[0] == 1 else call.bias[start : start + size]
        answers.append(attend(call._replace(query=query, key=key, value=value, bias=bias)))
    lses = [logs for _, logs in answers if logs is not None]
    return torch.cat([out for out, _ in answers]), torch.cat(lses) if lses else None
