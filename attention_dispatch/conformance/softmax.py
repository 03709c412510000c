"""The suite for softmax attention."""

import torch

from attention_dispatch import registry
from attention_dispatch.conformance.calls import Case
from attention_dispatch.conformance.cases import CASES as CASES
from attention_dispatch.conformance.comparison import Subject, bounds_for
from attention_dispatch.conformance.outcomes import Skipped
from attention_dispatch.conformance.procedures import PROCEDURES
from attention_dispatch.errors import ProviderUnavailable
from attention_dispatch.providers import OWN_KERNELS

PLAIN_PYTORCH = ("native_math", "fp8_emulated")
# They would spend minutes on the 5e11 scores of the largest case.
_MOST_PLAIN_SCORES = 2**33


def check(provider: str, case: Case, device: torch.device) -> dict[str, float]:
    loaded = registry.load(provider)
    if loaded.problem and provider not in OWN_KERNELS:
        raise ProviderUnavailable(loaded.problem + (f"; run: {loaded.install}" if loaded.install else ""))
    batch, heads, q_len, _ = case.shape
    if provider in PLAIN_PYTORCH and batch * heads * q_len * (case.k_len or q_len) > _MOST_PLAIN_SCORES:
        raise Skipped("too slow in plain PyTorch")
    # Otherwise a provider would leave these short cases to another.
    declared = getattr(getattr(loaded.adapter, "Options", None), "model_fields", ())
    options = {"min_seq": 0} if "min_seq" in declared else {}
    subject = Subject(provider, options, case, bounds_for(case, loaded.lossy))
    try:
        return PROCEDURES[case.procedure](subject, device)
    finally:
        if case.huge:
            torch.cuda.empty_cache()  # The other workers need that memory.
