"""A `FrozenRecord` acts as a frozen dataclass does, but generates no code.

Each dataclass adds 0.4 ms to the import of exprc, and there are dozens of operations and variants. A `NamedTuple` is
cheap too, but equals any other tuple of the same values.
"""

from typing import Any, ClassVar, NoReturn, Self, dataclass_transform

from exprc.support.symbolic import SizeHashed, cache_key


@dataclass_transform(frozen_default=True)
class FrozenRecord:
    """A subclass's annotations are its fields. Records of one class with equal fields are equal."""

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[attr-defined, misc]

    def __init__(self, *values: Any, **named: Any) -> None:
        fields = self._fields
        if len(values) != len(fields):  # The others are given by name, or have a default in the class.
            values += tuple([named[name] if name in named else getattr(self, name) for name in fields[len(values) :]])
        self.__dict__.update(zip(fields, values, strict=True), _values=values)

    def fields(self) -> dict[str, Any]:
        """Return the value of each field by its name."""
        return {name: getattr(self, name) for name in self._fields}

    def with_fields(self, **changes: Any) -> Self:
        """Return a record that differs from this one in the named fields."""
        return type(self)(**self.fields() | changes)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot change")

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        try:
            return hash(self.__dict__["_values"])
        except SizeHashed as error:  # Records are looked up only to share work, so a miss is harmless.
            return hash(cache_key(self.__dict__["_values"], error))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.fields().items())})"
