"""Frozen records without generated code. As dataclasses, the operations took a sixth of the time to import exprc."""

from typing import Any, ClassVar, NoReturn, dataclass_transform


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass's annotations are its fields. Records of one class with equal fields are equal."""

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[attr-defined, misc]

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = self._fields
        if len(values) != len(fields):
            values += tuple([named[x] if x in named else getattr(self, x) for x in fields[len(values) :]])
        self.__dict__.update(zip(fields, values, strict=True), _values=values)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot change")

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.__dict__["_values"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{x}={getattr(self, x)!r}' for x in self._fields)})"
