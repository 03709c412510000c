"""What happens when every named provider has declined a call, or one's kernels have failed."""

from collections.abc import Sequence

from attention_dispatch.compat.tracing import constant
from attention_dispatch.dispatch.selection import Selection
from attention_dispatch.errors import FallbackWarning, UnsupportedCall
from attention_dispatch.request import DEFERRED
from attention_dispatch.utils.log import warn_once


def tell(selection: Selection, policy: str) -> None:
    reasons = [reason for _, reason in selection.declined]
    # A call under min_seq is meant to go elsewhere.
    falls = selection.fell_back and DEFERRED not in reasons
    if falls:
        fall_back(policy, selection.declined)
    for _, failure in selection.failed:
        if not (falls and failure in reasons):
            warn_once(f"{failure}, so calls that need it go to another provider")


def fall_back(policy: str, declined: Sequence[tuple[str, str]]) -> None:
    """Raise, warn once per provider and reason, or stay quiet. `declined` is (name, reason) pairs."""
    if policy == "error":
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined)
        raise UnsupportedCall(f"no named provider can serve this call, and fallback is 'error':{reasons}")
    if policy == "warn":
        for name, reason in declined:
            _warn(name, reason)


@constant
def _warn(name: str, reason: str) -> None:
    warn_once(f"provider {name!r} declined a call, so 'auto' serves it: {reason}", FallbackWarning)
