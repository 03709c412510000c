"""Measuring providers on the calls that a user's own model makes: `tune` and `audit`."""

from attention_dispatch.tuning.auditing import audit
from attention_dispatch.tuning.tuner import tune

__all__ = ["audit", "tune"]
