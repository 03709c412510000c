"""The conformance suite behind `attention-dispatch verify`, for the tests and for plugin authors too."""

from attention_dispatch.conformance.outcomes import Outcome, Report
from attention_dispatch.conformance.runner import verify

__all__ = ["Outcome", "Report", "verify"]
