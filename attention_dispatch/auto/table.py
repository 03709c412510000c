"""The table that `auto` asks before its rules. Its answers depend on the file and the call alone."""

import math
import os
import uuid
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attention_dispatch import registry
from attention_dispatch.auto.tuning_file import Machine, Signature, TunedCall, TuningFile
from attention_dispatch.compat.tracing import constant, hint
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import Chain, publish, published, resolve
from attention_dispatch.utils.files import read_versioned

# An entry also serves calls whose every size is within this factor of its own.
REACH = 1.5
_CACHE_SIZE = 4096

_tables: "weakref.WeakValueDictionary[str, Table]" = weakref.WeakValueDictionary()
# By a table's token and a question. An answer holds a loaded provider, which may be replaced.
_answers: dict[tuple[Any, ...], Any] = {}
registry.dependent_caches.append(_answers)


class Table:
    """`calls` holds the entries for each device, by its name, such as "cuda:1"."""

    def __init__(self, path: str | os.PathLike[str], file: TuningFile) -> None:
        self.path = path
        self.calls: dict[str, list[TunedCall]] = {}
        gpus = range(torch.cuda.device_count())
        machines: dict[str, Machine] = {}
        for device in ("cpu", *(f"cuda:{index}" for index in gpus)):
            hardware = device if device == "cpu" else torch.cuda.get_device_name(device)
            if hardware not in machines:
                machines[hardware] = Machine.of(torch.device(device))
            if found := file.find(machines[hardware]):
                self.calls[device] = found.calls
        self.machines = list(machines.values())
        # A compiled graph guards on this, and so compiles again after new tuning.
        self.token = uuid.uuid4().hex
        _tables[self.token] = self

    def lookup(self, request: Request) -> Chain | None:
        """The tuned provider for this request, with its options."""
        query, key, value = request.query, request.key, request.value
        if is_dynamo_compiling():
            shapes = [tuple([hint(size) for size in x.shape]) for x in (query, key, value)]
            fields = str(query.dtype), shapes[0], shapes[1], shapes[2][3], tuple(sorted(features_of(request)))
            found = _answer_while_tracing(self.token, str(query.device), *fields)
            return published(found) if found else None
        sizes = query.shape, key.shape, value.shape
        question = self.token, query.device, query.dtype, sizes, features_of(request)
        try:
            return _answers[question]
        except KeyError:
            pass
        if len(_answers) >= _CACHE_SIZE:
            _answers.clear()
        answer = _answers[question] = self.answer(str(query.device), signature_of(request))
        return answer

    def answer(self, device: str, signature: Signature) -> Chain | None:
        entries = {call.signature: call for call in self.calls.get(device, ())}
        found = nearest(signature, entries)
        if found is None:
            return None
        call = entries[found]
        best = call.outcomes[call.best]
        try:
            chain = resolve(best.provider, best.options)
        except AttentionError as error:
            raise InvalidArguments(
                f"{self.path} chose {call.best!r}; tune again, or mend this: {error}"
            ) from None
        # Such a provider's timings hold for the exact shape only.
        unmeasured = found != signature and device != "cpu" and registry.load(chain.first).plans_each_shape
        return None if unmeasured else chain


def load(path: str | os.PathLike[str]) -> Table | None:
    """The file's table. A damaged file raises. A stale one warns, and leaves `auto` to its rules."""
    try:
        file = read_versioned(path, TuningFile)
    except InvalidArguments as error:
        raise InvalidArguments(f"ATTN_TUNING_FILE: {error}") from None
    table = Table(path, file)
    if table.calls:
        return table
    changes = [machine.differences(here) for machine in file.machines for here in table.machines]
    fewest = min(changes or [["it has no entries"]], key=len)
    warnings.warn(
        f"ATTN_TUNING_FILE: {path} is stale, so 'auto' follows its own rules ({'; '.join(fewest)}); "
        "run `attention-dispatch tune` here, which adds this machine to the file",
        stacklevel=2,
    )
    return None


def features_of(request: Request) -> frozenset[str]:
    """A request's features, and whether a mask tensor differs from row to row, which costs far more."""
    keep, bias, features = request.keep, request.bias, request.features
    # A reentrant checkpoint first runs without gradients, and its recompute must drop the same weights.
    if "dropout" in features:
        features = (features | {"grad"}) - {"bias_grad"}
    if (keep is not None and keep.shape[2] != 1) or (bias is not None and bias.shape[2] != 1):
        return features | {"dense"}
    return features


def signature_of(request: Request) -> Signature:
    dtype, features = str(request.dtype).removeprefix("torch."), tuple(sorted(features_of(request)))
    return Signature(dtype, tuple(request.query.shape), tuple(request.key.shape), request.value_dim, features)


def alike(signature: Signature, others: Iterable[Signature]) -> list[Signature]:
    """Those that differ from `signature` in nothing but batch size, head counts and lengths."""

    def kind(one: Signature) -> tuple[Any, ...]:
        return one.dtype, one.query[3], one.value_dim, one.features

    return [other for other in others if kind(other) == kind(signature)]


def nearest(signature: Signature, others: Iterable[Signature]) -> Signature | None:
    """The one of `others` that speaks for `signature`, if any is within reach."""
    sizes = signature.query + signature.key
    ranked = ((_factor(sizes, other.query + other.key), other) for other in alike(signature, others))
    factor, found = min(ranked, default=(math.inf, None))
    return found if factor <= REACH else None


def _factor(sizes: tuple[int, ...], others: tuple[int, ...]) -> float:
    return max(max(a, b) / max(min(a, b), 1) for a, b in zip(sizes, others, strict=True))


@constant
def _answer_while_tracing(token: str, device: str, dtype: str, *fields: Any) -> str:
    """The key of the published chain, or "" if no entry holds."""
    chain = _tables[token].answer(device, Signature(dtype.removeprefix("torch."), *fields))
    return "" if chain is None else publish(chain)
