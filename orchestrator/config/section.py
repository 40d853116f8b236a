"""The base of every config section, the types of its values, and which settings enter a fingerprint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from orchestrator import registry
from orchestrator.errors import did_you_mean
from orchestrator.store.filesystem import absolute, is_local


class How:
    """Marks a setting that is left out of its section's identity: `Annotated[int, How]`.

    Either it says only how the work is done, or the step identifies it otherwise, as it does a path by its content.
    """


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


def deep_merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """For settings that the user lays over ours: mappings merge, and anything else replaces."""
    nested = {key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)}
    return {**base, **{key: deep_merge(base[key], value) if key in nested else value for key, value in top.items()}}


def _locate(value: Any) -> Any:
    if value == "":
        raise ValueError("is empty, and should be a path or a URL")
    return absolute(str(value), getattr(value, "base", "")) if isinstance(value, str) else value


class Place(str):
    """The value of a `Location`, as a type of its own so that all of a config's places can be found."""


Location = Annotated[str, BeforeValidator(_locate), AfterValidator(Place), How]
"""A path or URL, made absolute. A place is never part of an identity. Write `Annotated[Location | None, How]` too."""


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

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        """The settings that shape a result, as JSON values by dotted key. All count unless they are marked."""
        settings: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if name in without or How in field.metadata:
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

    def components(self, prefix: str = "") -> dict[str, Component]:
        """Every component in this section and below it, by dotted key."""
        return {key: value for key, value in _values_in(self, prefix) if isinstance(value, Component)}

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


def _values_in(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """`value` and all that is nested in it, by dotted key."""
    yield key, value
    if isinstance(value, Section):
        value = {field.alias or name: getattr(value, name) for name, field in type(value).model_fields.items()}
    listed = enumerate(value) if isinstance(value, list | tuple) else ()
    for name, inner in value.items() if isinstance(value, dict) else listed:
        yield from _values_in(inner, f"{key}.{name}".lstrip("."))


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


class Choice(Section):
    """A subclass has one optional field for each name. Its fields are the table of what can be chosen."""

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def settings(self) -> Any:
        return getattr(self, self.name)

    def identity(self, prefix: str, *, without: Any = ()) -> dict[str, Any]:
        # Only the chosen name counts, so that a new choice changes no fingerprint.
        return {f"{prefix}.{self.name}".lstrip("."): self.settings.identity("")}

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = {data: None}
            if (name := next(iter(data))) not in cls.model_fields:
                raise ValueError(f"{name!r:.60} is not known; {did_you_mean(name, cls.model_fields)}")
        if not isinstance(data, dict) or len(data) != 1:
            raise ValueError("should be one name, or one name with its settings under it: {name: {key: value}}")
        ((name, settings),) = data.items()
        if settings is None and name in cls.model_fields:
            fields = get_args(cls.model_fields[name].annotation)[0].model_fields
            if required := [key for key, field in fields.items() if field.is_required()]:
                raise ValueError(f"needs its setting `{required[0]}`: {{{name}: {{{required[0]}: ...}}}}")
        return {name: {} if settings is None else settings}

    @model_serializer(mode="wrap")
    def _only_the_choice(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {self.name: handler(self).get(self.name, {})}


_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def is_hub_name(source: str) -> bool:
    """Whether the value of a `Pretrained` is a Hugging Face name. Any other is an absolute path or a URL."""
    return _HUB_NAME.fullmatch(source) is not None


def _locate_model(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not value:
        raise ValueError("is empty, and should be a Hugging Face name, a folder or a URL")
    place = absolute(str(value), getattr(value, "base", ""))
    # As in transformers, a folder wins over a model of the same name.
    return str(value) if is_hub_name(value) and not (is_local(place) and os.path.isdir(place)) else place


Pretrained = Annotated[str, BeforeValidator(_locate_model), AfterValidator(Place), How]
"""A Hugging Face `name` or `name@revision`, a folder, an export's URL, a run's address or a checkpoint's URL.

Write `Annotated[Pretrained | None, How]`. A name counts among the config's places as a path does, so that changing it
makes an unfinished run look the model up again.
"""


class Component(Section):
    """Something that a config chooses by name. Its fields are its settings, and its methods its code.

    Its module is imported with the config, so it should import torch and the like only inside those methods.
    """

    group: ClassVar[str]
    """Its group in the registry."""
    version: ClassVar[int | str | None] = None
    """For a user's component. Without it, any edit to its file counts as a change of its results."""
    also_chosen_by: ClassVar[tuple[str, ...]] = ()
    """The dotted keys that decide its kind where that is not given."""

    kind: str | None = None
    """The name that it was chosen by."""

    _ignored: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def choose(cls, kind: str, settings: Mapping[str, Any]) -> Self:
        """The component of this group with that name. Settings that belong to another kind are set aside."""
        try:
            chosen = registry.find(cls.group, kind)
        except ValueError as error:
            raise error_at("kind", kind, str(error)) from None
        ignored = {
            key: value for key, value in settings.items() if key not in chosen.fields_by_key() and cls._kinds_with(key)
        }
        component = chosen.model_validate(
            {"kind": kind} | {key: settings[key] for key in settings if key not in ignored}
        )
        component._ignored = ignored
        return component

    def ignored_settings(self) -> dict[str, list[str]]:
        """The keys that were set aside and are not at their defaults, each with the kinds that would use it."""
        kinds = {key: self._kinds_with(key) for key in self._ignored}
        return {
            key: kinds[key]
            for key, value in self._ignored.items()
            if all(registry.find(self.group, kind).fields_by_key()[key].default != value for kind in kinds[key])
        }

    def identity(self, prefix: str, *, without: Iterable[str] = ()) -> dict[str, Any]:
        code = registry.code_version(type(self))
        return super().identity(prefix, without=without) | ({f"{prefix}.code".lstrip("."): code} if code else {})

    @classmethod
    def _kinds_with(cls, key: str) -> list[str]:
        return [kind for kind in registry.BUILT_IN[cls.group] if key in registry.find(cls.group, kind).fields_by_key()]

    @model_serializer(mode="wrap")
    def _with_ignored(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A study's variant may choose the kind that they are for."""
        return handler(self) | self._ignored


def by_kind(base: type[Component], default: str | None = None) -> BeforeValidator:
    """For a field whose mapping names its component: `Annotated[SerializeAsAny[Task], by_kind(Task)]`."""

    def choose(data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (kind := data.get("kind") or default) is None:
            raise error_at("kind", None, f"is required; {did_you_mean('', registry.names(base.group))}")
        return base.choose(kind, data)

    return BeforeValidator(choose)


def name_in(group: str) -> AfterValidator:
    """For a field that only names a component: `Annotated[str, name_in("optimizer")]`."""
    return AfterValidator(lambda name: registry.find(group, name) and name)


def error_at(key: str, value: Any, message: str) -> ValidationError:
    error = InitErrorDetails(
        type=PydanticCustomError("explained", "{text}", {"text": message}), loc=(key,), input=value
    )
    return ValidationError.from_exception_data("Component", [error])
