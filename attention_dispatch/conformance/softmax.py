"""The suite for softmax attention."""

import torch

from attention_dispatch import registry
from attention_dispatch.conformance import candidates, procedures
from attention_dispatch.conformance.calls import Case
from attention_dispatch.conformance.cases import CASES as CASES
from attention_dispatch.conformance.comparison import Comparison
from attention_dispatch.conformance.outcomes import Skipped
from attention_dispatch.conformance.route import Route
from attention_dispatch.scope.chains import resolve

# Plain PyTorch would spend minutes on the 5e11 scores of the largest case.
_MOST_PLAIN_SCORES = 2**33


def check(label: str, case: Case, device: torch.device) -> dict[str, float]:
    ((_, provider, options),) = candidates.parse([label])
    loaded = registry.load(provider)
    if loaded.problem and not loaded.bundled:
        resolve(provider)  # Raises, with the cause and the install command.
    batch, heads, q_len, _ = case.shape
    if loaded.reference and batch * heads * q_len * (case.k_len or q_len) > _MOST_PLAIN_SCORES:
        raise Skipped("too slow in plain PyTorch")
    if "min_seq" in getattr(getattr(loaded.adapter, "Options", None), "model_fields", ()):
        options.setdefault("min_seq", "0")  # Or it would leave these short cases to another provider.
    if provider == "sparse" and "density" not in options:
        options.setdefault("top_p", "1")  # On random inputs, no bound holds for what skipping loses.
    comparison = Comparison(Route(provider, options), case, loaded.lossy, device)
    worst: dict[str, float] = {}
    try:
        for errors in (case.procedure or procedures.compare)(comparison):
            worst |= {name: max(error, worst.get(name, 0.0)) for name, error in errors.items()}
        return worst
    finally:
        if case.huge:
            torch.cuda.empty_cache()  # The other workers need that memory.
