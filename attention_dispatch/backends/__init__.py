"""One adapter a file: why it declines a request, and how it runs one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Adapters are loaded by their paths, so mypy would not see what they are used as.
    from attention_dispatch.backends import (
        flex,
        fp8,
        fp8_emulated,
        native,
        native_cudnn,
        native_efficient,
        native_flash,
        native_math,
        sparse,
        triton,
    )
    from attention_dispatch.backends.lowering.library import Library
    from attention_dispatch.request import Adapter, Request, Result

    _adapters: list[Adapter[Request, Result]] = [flex, fp8, fp8_emulated, sparse, triton, Library("any")]
    _adapters += [native, native_cudnn, native_efficient, native_flash, native_math]
