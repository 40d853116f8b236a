"""An entry of a list that names one of several things, with or without settings: `name` or `{name: {...}}`."""

from __future__ import annotations

from typing import Any, get_args

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from orchestrator.config.section import Section, did_you_mean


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
