"""Files that are never left half-written, and that say which format they hold."""

import json
import os
import uuid
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.paths import typed_path

Model = TypeVar("Model", bound=BaseModel)

# Our files take under a megabyte, and nest under ten deep.
MAX_BYTES, MAX_DEPTH = 2**26, 32


def write_atomically(path: str | os.PathLike[str], data: str | bytes) -> None:
    """Afterwards `path` holds its old contents or all of `data`, even if the process is killed."""
    target = typed_path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a rename is only atomic within one file system.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_versioned(path: str | os.PathLike[str], model: type[Model]) -> Model:
    """Reads JSON into a model whose `format` and `version` fields have this release's values as defaults."""
    kind, version = (model.model_fields[name].default for name in ("format", "version"))
    try:
        with typed_path(path).open("rb") as file:
            content = _parsed(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InvalidArguments(f"can't read {path}: {error.strerror}") from error
    except OverflowError as error:
        raise InvalidArguments(f"{path} {error}; pass a file of format {kind!r}") from None
    except ValueError as error:
        raise InvalidArguments(f"{path} is not JSON ({error}); pass a file of format {kind!r}") from error
    if not isinstance(content, dict) or content.get("format") != kind:
        raise InvalidArguments(f"{path} holds something else; pass a file of format {kind!r}")
    if content.get("version") != version:
        raise InvalidArguments(
            f"{path} has format version {content.get('version')!r}, and this release reads {version}; "
            "upgrade attention-dispatch, or write the file again"
        )
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InvalidArguments(f"{path} is damaged at {place}: {first['msg']}; write it again") from error


def _parsed(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise OverflowError(f"is over {MAX_BYTES >> 20} MiB")
    too_deep = OverflowError(f"nests over {MAX_DEPTH} deep")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(MAX_DEPTH):
        nested = [each for each in level if isinstance(each, (dict, list))]
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    if any(isinstance(each, (dict, list)) for each in level):
        raise too_deep
    return content
