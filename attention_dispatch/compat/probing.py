"""Going on without a private name of another library, once it has gone."""

import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_warned: set[str] = set()


def probe(path: str, fallback: Any, loss: str | None = None) -> Any:
    """The object at `module:attribute`, or else `fallback`. `loss` says what that costs, if anything."""
    with tolerating(loss, path.replace(":", ".")):
        return pkgutil.resolve_name(path)
    return fallback


@contextmanager
def tolerating(loss: str | None, name: str | None = None) -> Iterator[None]:
    """A missing name ends the block, with one warning. So it must look them all up before it changes any."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if loss is not None and loss not in _warned:
            _warned.add(loss)
            cause = f"{name} has gone" if name else f"a name has gone ({error})"
            message = f"{cause}, so {loss}; upgrade attention-dispatch"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
