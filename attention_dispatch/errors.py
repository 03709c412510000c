"""The errors and the warning that callers may catch."""


class AttentionError(Exception):
    """The base of every error that the dispatcher raises."""


class UnknownProvider(AttentionError, ValueError):
    """No provider has this name."""


class ProviderUnavailable(AttentionError):
    """The package of every named provider is missing or broken.

    The message has the cause and the install command. Our own providers decline instead.
    """


class UnsupportedCall(AttentionError):
    """Every named provider declined the call under `fallback="error"`, or an argument can't be honoured."""


class InvalidArguments(AttentionError, RuntimeError):
    """An argument, option or setting has no valid meaning. SDPA raises `RuntimeError` for such a call.

    It is also a `TypeError`, `IndexError` or `NotImplementedError` where SDPA raises that. A damaged file
    gives it too.
    """


# Where SDPA raises something more particular, the same `except` must go on catching it.


class InvalidType(InvalidArguments, TypeError):
    """An argument is the wrong kind of object."""


class InvalidRank(InvalidArguments, IndexError):
    """A tensor has too few dimensions."""


class InvalidDtype(InvalidArguments, NotImplementedError):
    """Attention is not defined for this dtype."""


class KernelFailure(AttentionError):
    """A kernel can't be compiled, loaded or fitted. The dispatcher then tries the next provider."""


class FallbackWarning(UserWarning):
    """Every named provider declined a call, so `auto` served it."""
