"""The environment variables, and the validation of providers' options. Imported on first use."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.log import set_level
from attention_dispatch.utils.paths import typed_path
from attention_dispatch.utils.text import normalise_name

# For each setting, the first of its variables that is not empty counts.
VARIABLES = {
    "provider": ("ATTN_PROVIDER", "FINETRAINERS_ATTN_PROVIDER"),
    "options": ("ATTN_OPTIONS",),
    "checks": ("ATTN_CHECKS", "FINETRAINERS_ATTN_CHECKS"),
    "fallback": ("ATTN_FALLBACK",),
    "tuning_file": ("ATTN_TUNING_FILE",),
    "linear_provider": ("ATTN_LINEAR_PROVIDER",),
    "log": ("ATTN_LOG",),
}
_LEVELS = dict.fromkeys(("1", "true", "on"), "info") | dict.fromkeys(("0", "false", "off", "warn"), "warning")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    provider: str = "auto"
    options: dict[str, str] = {}
    checks: bool = False
    fallback: Literal["warn", "error", "quiet"] = "warn"
    tuning_file: Path | None = None
    linear_provider: str = "auto"
    log: Literal["debug", "info", "warning", "error", "critical"] | None = None

    @field_validator("checks", "fallback", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return normalise_name(value) if isinstance(value, str) else value

    @field_validator("log", mode="before")
    @classmethod
    def _level(cls, value: str) -> str:
        return _LEVELS.get(normalise_name(value), normalise_name(value))

    @field_validator("tuning_file")
    @classmethod
    def _in_home(cls, path: Path | None) -> Path | None:
        return path and typed_path(path)

    @field_validator("options", mode="before")
    @classmethod
    def _pairs(cls, value: Any) -> Any:
        return parse_options(value) if isinstance(value, str) else value


def parse_options(text: str) -> dict[str, str]:
    """`"min_seq=2048, qk=fp8"` as a dict. Raises `ValueError`."""
    options = {}
    for pair in filter(str.strip, text.split(",")):
        name, _, value = pair.partition("=")
        if not (name.strip() and value.strip()):
            raise ValueError(f"{pair.strip()!r} is not name=value, as in min_seq=2048,qk=fp8")
        options[normalise_name(name)] = value.strip()
    return options


@functools.cache
def environment() -> Settings:
    """The variables, read once."""
    used = {
        field: variable
        for field, variables in VARIABLES.items()
        for variable in reversed(variables)
        if os.environ.get(variable, "").strip()
    }
    settings = validate(Settings, {field: os.environ[name].strip() for field, name in used.items()}, used)
    if settings.log:
        set_level(settings.log)
    return settings


def validate(model: type[BaseModel], values: Mapping[str, Any], labels: Mapping[str, str] = {}) -> Any:
    """`model(**values)`, failing with an `InvalidArguments` that names the value, by its label if any."""
    try:
        return model(**values)
    except ValidationError as error:
        faults = error.errors()
    # A choice such as qk=FP8 is spelled as freely as any name, while free text such as a path is kept.
    respelled = {
        str(fault["loc"][0]): normalise_name(fault["input"])
        for fault in faults
        if fault["type"] == "literal_error" and isinstance(fault["input"], str)
    }
    if any(values.get(field) != value for field, value in respelled.items()):
        return validate(model, {**values, **respelled}, labels)
    field = str(faults[0]["loc"][0]) if faults[0]["loc"] else "options"
    name, first = labels.get(field, field), faults[0]
    raise InvalidArguments(f"{name}={first['input']!r} is not valid: {first['msg']}")
