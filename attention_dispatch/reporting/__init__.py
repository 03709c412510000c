"""`run --report`: counts and times a whole process's attention calls, at almost no cost to it."""

from attention_dispatch.reporting.session import metering, report_at_exit

__all__ = ["metering", "report_at_exit"]
