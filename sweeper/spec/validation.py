"""Turns pydantic's findings into messages that name the key and the mend."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from trainables.errors import InputError, suggest

M = TypeVar("M", bound=BaseModel)


def validated(section: type[M], value: Any, key: str = "") -> M:
    try:
        return section.model_validate(value)
    except ValidationError as error:
        raise InputError("\n".join(_message(section, finding, key) for finding in error.errors())) from None


def _message(section: type[BaseModel], finding: Any, key: str) -> str:
    location = finding["loc"]
    place = ".".join(str(part) for part in (key, *location) if part != "") or "the spec"
    match finding["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"{place}: unknown key. {suggest(str(location[-1]), _keys_at(section, location[:-1]))}"
        case "missing":
            return f"{place}: missing."
        case "value_error":
            return f"{place}: {finding['ctx']['error']}."
        case "model_type" | "dict_type":
            return f"{place}: should be a mapping of keys to values, not {finding['input']!r}."
        case "too_short":
            return f"{place}: needs at least {finding['ctx']['min_length']} in the list."
    return f"{place}: {finding['msg'].removeprefix('Input ')}, not {finding['input']!r}."


def _keys_at(section: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    for part in location:
        if part in section.model_fields:
            section = next(_sections_in(section.model_fields[str(part)].annotation), section)
    return [field.alias or name for name, field in section.model_fields.items()]


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
