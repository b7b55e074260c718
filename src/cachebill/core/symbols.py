"""Symbolic execution: values that record what a function does with them, as lines of Python.

A symbol has the value of one real row, so the function takes that row's branches. Each test that it makes becomes a
guard, and a row that passes every guard takes the same branches. An operation that cannot be recorded, such as hashing
a symbol or passing it to a C function, raises an exception. Only `type(value)` goes unnoticed, so code that may be
given a symbol uses `isinstance` or `value.__class__`.

The lines hold no text from the row. They refer to every string by the name of a constant.
"""

import operator
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple, cast

from msgspec import Struct
from msgspec.structs import astuple, replace

_MAX_SEQUENCE_LENGTH = 16
"""Each length of a list is another code path, so a longer list is not iterated."""


class UnrecordableError(Exception):
    """The function did something that a `CodePath` cannot repeat."""


class Line(NamedTuple):
    source: str
    """A statement, or the condition of a guard."""
    is_guard: bool


class Expression(NamedTuple):
    source: str
    value: Any
    """For the row that is being recorded."""
    is_constant: bool


class Constants:
    """The global variables of generated code."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._names: dict[tuple[object, str], str] = {}

    def get_name(self, value: object) -> str:
        """Return the source of `value`, which must be hashable or a list of strings."""
        if value is None or type(value) in (bool, int):
            return f"({value!r})"
        key = list if type(value) is list else value, repr(value)  # 1 equals 1.0, but for its repr.
        name = self._names.setdefault(key, f"c{len(self._names)}")
        self.namespace[name] = value
        return name


class CodePath:
    """The operations and guards of one run of a function."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.lines: dict[Line, None] = {}
        """An ordered set, since a guard that has passed need not be repeated."""
        self._variables: dict[str, Any] = {}
        """By the source of their expression."""

    def add_guard(self, condition: str) -> None:
        self.lines[Line(condition, is_guard=True)] = None

    def add_input(self, name: str, value: object) -> Any:
        """Return the symbol for the variable `name`, of any type. None and a Boolean need only a guard."""
        if value is None or type(value) is bool:
            self.add_guard(f"{name} is {value}")
            return value
        self.add_guard(f"type({name}) is {self.constants.get_name(type(value))}")
        return (_DictSymbol if type(value) is dict else Symbol)(self, name, value)

    def add_variable(self, source: str, value: object, has_fixed_type: bool = False) -> Any:
        """Return the symbol for the expression `source`. `has_fixed_type` says that its operands determine its type."""
        if has_fixed_type and type(value) is bool:
            self.add_guard(source if value else f"not {source}")
            return value
        if source not in self._variables:
            name = f"v{len(self._variables)}"
            self.lines[Line(f"{name} = {source}", is_guard=False)] = None
            self._variables[source] = Symbol(self, name, value) if has_fixed_type else self.add_input(name, value)
        return self._variables[source]

    def add_operation(self, template: str, function: Callable[..., Any], *operands: object, is_typed: bool) -> Any:
        """Return the result of `function`, whose source is `template` with a field for each of `operands`."""
        expressions = list(map(self.build_expression, operands))
        values = [expression.value for expression in expressions]
        if all(expression.is_constant for expression in expressions):
            return function(*values)
        token = _current_path.set(None)
        try:
            value = function(*values)
        except Exception as error:  # The caller must not handle it, since no guard would test for it.
            raise UnrecordableError from error
        finally:
            _current_path.reset(token)
        return self.add_variable(template.format(*(expression.source for expression in expressions)), value, is_typed)

    def add_call(
        self, function: Callable[..., Any], arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> Any:
        """Return the result of `function`. The names of `keywords` are written in the source."""

        def call_function(*values: object) -> Any:
            return function(*values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True)))

        is_typed = getattr(function, "__annotations__", {}).get("return") in (bool, int, float, str)
        fields = "{}, " * len(arguments) + "".join(f"{name}={{}}, " for name in keywords)
        template = f"{self.constants.get_name(function)}({fields})"
        return self.add_operation(template, call_function, *arguments, *keywords.values(), is_typed=is_typed)

    def build_expression(self, value: Any) -> Expression:
        """Return the expression that builds `value`, which may be or contain symbols."""
        kind = type(value)
        if kind is _RenamedDictSymbol:
            return self.build_expression(dict(value))
        if issubclass(kind, Symbol):
            return Expression(value._name, value._value, is_constant=False)
        if not issubclass(kind, Struct | tuple | list | dict):
            return Expression(self.constants.get_name(value), value, is_constant=True)
        is_struct = issubclass(kind, Struct)
        parts = list(
            map(self.build_expression, astuple(value) if is_struct else value.items() if kind is dict else value)
        )
        is_immutable = value.__struct_config__.frozen if is_struct else issubclass(kind, tuple)
        if is_immutable and all(part.is_constant for part in parts):
            return Expression(self.constants.get_name(value), value, is_constant=True)
        source, values = f"({''.join(f'{part.source}, ' for part in parts)})", [part.value for part in parts]
        if kind in (tuple, list, dict):
            return Expression(source if kind is tuple else f"{kind.__name__}({source})", kind(values), False)
        return Expression(self.constants.get_name(kind) + source, kind(*values), is_constant=False)

    def run[R](self, function: Callable[..., R], *arguments: object) -> R:
        """Return the result of `function`, with this as the path that `opaque` functions are recorded in."""
        token = _current_path.set(self)
        try:
            return function(*arguments)
        finally:
            _current_path.reset(token)


_current_path = ContextVar[CodePath | None]("current_path", default=None)


def opaque[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return the pure `function`, recorded as one call when it is given symbols.

    Its own branches add no code paths. A return annotation of `bool`, `int`, `float` or `str` saves a guard.
    """

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        if (path := _current_path.get()) is None:
            return function(*arguments, **keywords)
        return cast("R", path.add_call(function, arguments, keywords))

    return call_function


replace_fields = opaque(replace)
"""`msgspec.structs.replace` for a struct that may be a symbol."""


def get_constant[T](value: T) -> T:
    """Return the real value of a symbol, and any other `value` unchanged. Each distinct value is another code path."""
    if type(value) is not Symbol:
        return value
    symbol = cast("Symbol", value)
    symbol._path.add_guard(f"{symbol._name} == {symbol._path.constants.get_name(symbol._value)}")
    return cast("T", symbol._value)


def _create_operator(function: Callable[..., Any], template: str) -> Callable[..., Any]:
    def apply_operator(*operands: Any) -> Any:
        return operands[0]._path.add_operation(template, function, *operands, is_typed=True)

    return apply_operator


_add, _subtract = _create_operator(operator.add, "{} + {}"), _create_operator(operator.sub, "{} - {}")
_add_reflected = _create_operator(lambda right, left: left + right, "{1} + {0}")


class Symbol:
    """A variable in generated code. It passes for an instance of its value's class."""

    __slots__ = ("_name", "_path", "_value")

    def __init__(self, path: CodePath, name: str, value: Any) -> None:
        self._path, self._name, self._value = path, name, value

    __lt__ = _create_operator(operator.lt, "{} < {}")
    __le__ = _create_operator(operator.le, "{} <= {}")
    __gt__ = _create_operator(operator.gt, "{} > {}")
    __ge__ = _create_operator(operator.ge, "{} >= {}")
    __contains__ = _create_operator(operator.contains, "{1} in {0}")
    __mul__ = _create_operator(operator.mul, "{} * {}")
    __truediv__ = _create_operator(operator.truediv, "{} / {}")
    __abs__ = _create_operator(abs, "abs({})")
    __rsub__ = _create_operator(lambda right, left: left - right, "{1} - {0}")

    def __eq__(self, other: object) -> Any:
        if other is None or (other is self and type(self._value) is int):
            return other is self
        return self._path.add_operation("{} == {}", operator.eq, self, other, is_typed=True)

    def __add__(self, other: object) -> Any:
        return self if _is_zero(other) else _add(self, other)

    def __radd__(self, other: object) -> Any:
        return self if _is_zero(other) else _add_reflected(self, other)

    def __sub__(self, other: object) -> Any:
        return self if _is_zero(other) else _subtract(self, other)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __bool__(self) -> bool:
        return bool(self._path.add_variable(self._name, bool(self._value), has_fixed_type=True))

    def __len__(self) -> int:
        self._path.add_guard(f"len({self._name}) == {len(self._value)}")
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._value, list | tuple) or len(self) > _MAX_SEQUENCE_LENGTH:
            raise UnrecordableError
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and type(self._value) is list:
            return list(self)[key]
        return self._path.add_operation("{}[{}]", operator.getitem, self, key, is_typed=type(self._value) is str)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._value, name)
        if not callable(attribute):
            return self._path.add_variable(f"{self._name}.{name}", attribute)
        if isinstance(self._value, list | dict | set):  # Its methods may mutate it.
            raise UnrecordableError
        return partial(self._call_method, name)

    def __str__(self) -> str:
        return str(get_constant(self))

    def __repr__(self) -> str:
        raise UnrecordableError

    def __format__(self, _: str) -> str:
        raise UnrecordableError

    def __copy__(self) -> Any:
        """Return a real struct of symbols, which may be changed."""
        return type(self._value)(*map(self.__getattr__, self._value.__struct_fields__))

    def _call_method(self, name: str, *arguments: object) -> Any:
        template, method = f"{{}}.{name}({'{}, ' * len(arguments)})", getattr(type(self._value), name)
        return self._path.add_operation(template, method, self, *arguments, is_typed=type(self._value) is str)


class _DictSymbol(Symbol, Mapping[str, Any]):
    """A dictionary. Any lookup guards its keys, and a value that is never looked up may be anything."""

    _logged_keys: dict[str, str] | None = None
    """The key of the real dictionary for each key of this one. None until the keys have a guard."""

    def keys(self) -> KeysView[str]:
        return self._get_logged_keys().keys()

    def _get_logged_keys(self) -> dict[str, str]:
        if self._logged_keys is None:
            self._path.add_guard(f"[*{self._name}] == {self._path.constants.get_name([*self._value])}")
            self._logged_keys = {key: key for key in self._value}
        return self._logged_keys

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        variable = Symbol(self._path, self._name, self._value)
        return variable[self._get_logged_keys()[key]]

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __str__(self) -> str:
        raise UnrecordableError


class _RenamedDictSymbol(_DictSymbol):
    """A dictionary whose keys are not those of its variable."""


def rename_keys(record: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return `record` with `keys` in place of its own. A symbol's values get no guard until they are looked up."""
    if type(record) is not _DictSymbol:
        return dict(zip(keys, record.values(), strict=True))
    renamed = _RenamedDictSymbol(record._path, record._name, record._value)
    renamed._logged_keys = dict(zip(keys, record._get_logged_keys().values(), strict=True))
    return cast("dict[str, Any]", renamed)


def _is_zero(value: object) -> bool:
    return type(value) is int and not value
