"""`install(replace=...)`: the libraries whose imports can give our drop-ins."""

from collections.abc import Iterable
from contextlib import ExitStack

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.integrations import diffusers_libraries, transformers_flash, wan
from attention_dispatch.utils.aliasing import Alias, add_alias
from attention_dispatch.utils.text import normalise_name, suggest

_OURS = "attention_dispatch.drop_in"
_BUILT_ON_FLASH = ("xformers", "mslk", "transformer_engine")
LIBRARIES = {
    # FlashAttention 4 is `flash_attn.cute`.
    "flash_attn": Alias(f"{_OURS}.flash_attn", "flash_attn", "2.8.3", "cute", _BUILT_ON_FLASH),
    "flash_attn_interface": Alias(
        f"{_OURS}.flash_attn_interface", "flash_attn_3", "3.0.0", None, _BUILT_ON_FLASH
    ),
    "xformers": Alias(f"{_OURS}.xformers", "xformers", "0.0.35"),
    "sageattention": Alias(f"{_OURS}.sageattention", "sageattention", "2.2.0"),
}

_replaced: set[str] = set()


def parse(replace: str | Iterable[str] | None) -> list[str]:
    """The import names that `replace` stands for. Raises `InvalidArguments`."""
    if replace is None:
        return []
    items = list(replace) if isinstance(replace, Iterable) and not isinstance(replace, str) else [replace]
    if not all(isinstance(item, str) for item in items):
        raise InvalidArguments(f"replace={replace!r} is not valid; pass 'all', or some of {list(LIBRARIES)}")
    names = [normalise_name(name) for item in items for name in item.split(",") if name.strip()]
    for name in names:
        if name != "all" and name not in LIBRARIES:
            raise InvalidArguments(
                f"there is no drop-in to replace {name!r}; {suggest(name, ['all', *LIBRARIES])}"
            )
    return [name for name in LIBRARIES if name in names or "all" in names]


def replace_library(undo: ExitStack, name: str) -> None:
    if name in _replaced:
        return
    _replaced.add(name)
    undo.callback(_replaced.remove, name)
    add_alias(undo, name, LIBRARIES[name])
    transformers_flash.offer(undo, name, LIBRARIES[name].distribution)
    diffusers_libraries.offer(undo, name, LIBRARIES[name])
    wan.offer(undo, name)
