"""The errors and the warning that callers may catch."""


class AttentionError(Exception):
    """The base of every error that the dispatcher raises."""


class UnknownProvider(AttentionError, ValueError):
    """No provider has this name."""


class ProviderUnavailable(AttentionError):
    """The package of every named provider is missing or broken."""


class UnsupportedCall(AttentionError):
    """Every named provider declined the call, and falling back is switched off."""


class InvalidArguments(AttentionError):
    """An argument, option or setting has no valid meaning."""


class FallbackWarning(UserWarning):
    """Every named provider declined a call, so `auto` served it."""
