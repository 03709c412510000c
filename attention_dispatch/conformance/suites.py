"""Finds the cases for a provider, and runs one of them to an outcome.

A suite is a module with `CASES` and `check(provider, case, device) -> errors`. A case has a `name`,
shares its `variant` with those that need the same compiled kernels, may say that it `needs_gpu`, and is
`huge` if that must be a large one.
"""

import time
from functools import partial
from types import ModuleType

import torch

from attention_dispatch import registry
from attention_dispatch.conformance import linear, softmax
from attention_dispatch.conformance.outcomes import Outcome, Skipped, Status, Wrong
from attention_dispatch.errors import ProviderUnavailable, UnsupportedCall


def suite_of(provider: str) -> ModuleType:
    return linear if provider.startswith(linear.PREFIX) else softmax


def run_case(provider: str, case_name: str, device: torch.device, named: bool) -> Outcome:
    """`named` says that the user asked for this provider, and did not leave the choice to us."""
    suite, ended = suite_of(provider), partial(Outcome, provider=provider, case=case_name)
    if not named and registry.find(provider.removeprefix(linear.PREFIX)).downloads:
        reason = "may download a kernel, so it is checked only when named"
        return ended(status="unavailable", reason=reason)
    case = next(case for case in suite.CASES if case.name == case_name)
    start = time.perf_counter()
    try:
        outcome = ended(status="right", errors=suite.check(provider, case, device))
    except Wrong as error:
        outcome = wrong(provider, case_name, str(error))
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) and case.huge:
            error = Skipped("too little free GPU memory")
        if status := _HARMLESS.get(type(error)):
            outcome = ended(status=status, reason=str(error))
        else:
            message = " ".join(str(error).split())
            outcome = wrong(provider, case_name, f"raised {type(error).__name__}: {message[:400]}")
    return outcome.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})


def wrong(provider: str, case_name: str, reason: str) -> Outcome:
    status: Status = "torch_fault" if provider == "native" else "wrong"
    return Outcome(provider=provider, case=case_name, status=status, reason=reason)


_HARMLESS: dict[type, Status] = {
    UnsupportedCall: "declined",
    ProviderUnavailable: "unavailable",
    Skipped: "skipped",
}
