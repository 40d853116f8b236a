"""The base of every config section, and the marks that decide which settings enter a fingerprint."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from orchestrator.store.filesystem import absolute


class How:
    """Marks a setting that is left out of its section's identity: `Annotated[int, How]`.

    Either it says only how the work is done, or the step identifies it otherwise, as it does a path by its content.
    """


@dataclass(frozen=True)
class AddedLater:
    """Marks a setting that is newer than some stored results: `Annotated[bool, AddedLater(False)]`.

    It stays out of the identity while it holds the value that those results were made with.
    """

    old_value: Any


class Text(str):
    """A string from a config file, which remembers the folder that its relative paths start from."""

    base = ""


class Spelt:
    """Mixed into the numbers from a config file. Where text is wanted, `1.10` must not turn into `1.1`."""

    text: Text


class SpeltInt(int, Spelt):
    pass


class SpeltFloat(float, Spelt):
    pass


def _locate(value: Any) -> Any:
    if value == "":
        raise ValueError("is empty, and should be a path or a URL")
    return absolute(str(value), getattr(value, "base", "")) if isinstance(value, str) else value


class Place(str):
    """The value of a `Location`, as a type of its own so that all of a config's places can be found."""


Location = Annotated[str, BeforeValidator(_locate), AfterValidator(Place), How]
"""A path or URL, made absolute. A place is never part of an identity. Write `Annotated[Location | None, How]` too."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, or else all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.55)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are {', '.join(names)}"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_default=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        """The settings that shape a result, as JSON values by dotted key. All count unless they are marked."""
        settings: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if name in without or How in field.metadata or AddedLater(value) in field.metadata:
                continue
            key = f"{prefix}.{field.alias or name}".lstrip(".")
            settings |= value.identity(key) if isinstance(value, Section) else {key: _identity_of(value)}
        return settings

    def places(self, prefix: str = "") -> dict[str, str]:
        """Every path and URL in this section and below it, by dotted key."""
        places: dict[str, str] = {}
        for name, field in type(self).model_fields.items():
            places |= _places_in(getattr(self, name), f"{prefix}.{field.alias or name}".lstrip("."))
        return places

    @field_validator("*", mode="before")
    @classmethod
    def _read_scalar(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and _is_numeric(annotation):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        if isinstance(value, Spelt) and _is_text(annotation):
            return value.text
        return value

    @model_validator(mode="wrap")
    @classmethod
    def _explain_errors(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return handler(data)
        except ValidationError as failure:
            errors = [
                InitErrorDetails(
                    type=PydanticCustomError("explained", "{text}", {"text": cls._explain(error)}),
                    loc=error["loc"],
                    input=error["input"],
                )
                for error in failure.errors()
            ]
            raise ValidationError.from_exception_data(cls.__name__, errors) from None

    @classmethod
    def _explain(cls, error: ErrorDetails) -> str:
        given = error["input"]
        shown = f"{given!r:.60}" if not isinstance(given, dict | list) else f"a {_SHAPES[isinstance(given, list)]}"
        match error["type"]:
            case "explained":
                return error["msg"]
            case "extra_forbidden" | "invalid_key":
                keys = [field.alias or name for name, field in cls.model_fields.items()]
                return f"unknown key; {did_you_mean(error['loc'][-1], keys)}"
            case "literal_error":
                choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
                return f"{shown} is not known; {did_you_mean(given, choices)}"
            case "missing":
                return "is required"
            case "value_error":
                return str(error["ctx"]["error"])
            case "model_type" | "dict_type":
                return f"should be a mapping of keys to values, not {shown}"
            case "list_type" | "tuple_type":
                return f"should be a list such as [a, b], not {shown}"
        return f"{error['msg'].removeprefix('Input ').split(', unable to')[0].split(', got ')[0]}, not {shown}"


_SHAPES = ("mapping", "list")


def _is_numeric(annotation: Any) -> bool:
    if annotation in (int, float):
        return True
    options = getattr(annotation, "__args__", ())
    return bool not in options and any(type(option) is int or _is_numeric(option) for option in options)


def _is_text(annotation: Any) -> bool:
    options = [option for option in getattr(annotation, "__args__", ()) if option is not type(None)]
    is_container = get_origin(annotation) in (list, dict, tuple)
    return annotation is str or (bool(options) and not is_container and all(map(_is_text, options)))


def _places_in(value: Any, key: str) -> dict[str, str]:
    if isinstance(value, Place):
        return {key: str(value)}
    if isinstance(value, Section):
        return value.places(key)
    listed = enumerate(value) if isinstance(value, list | tuple) else ()
    entries = value.items() if isinstance(value, dict) else listed
    return {found: place for index, entry in entries for found, place in _places_in(entry, f"{key}.{index}").items()}


def _identity_of(value: Any) -> Any:
    if isinstance(value, Section):
        return value.identity("")
    if isinstance(value, list | tuple):
        return [_identity_of(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _identity_of(item) for key, item in value.items()}
    return value
