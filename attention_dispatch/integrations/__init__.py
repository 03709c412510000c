"""What `install` adds to transformers and diffusers. Neither is imported until the user imports it."""

from contextlib import ExitStack
from functools import partial

from attention_dispatch.import_hooks import when_imported
from attention_dispatch.integrations import diffusers_backend, transformers_attention


def register(undo: ExitStack) -> None:
    for module, hook in (
        ("transformers.modeling_utils", transformers_attention.register),
        ("diffusers.models.attention_dispatch", diffusers_backend.register),
    ):
        when_imported(undo, module, partial(hook, undo))
