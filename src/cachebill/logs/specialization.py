"""Compiling a reader's method for the shapes of row that a log has.

Nearly all the work of reading a row is deciding what its keys mean, and a log has few layouts. `specialize` runs the
method on symbols for a sample of rows, and compiles the recorded code paths into one function. That function has no
logic of its own: a row that fails a guard or raises an exception is read by the method.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import update_wrapper
from threading import Lock
from types import FunctionType
from typing import Any, Concatenate, NamedTuple, cast

from msgspec import Struct

from cachebill.core.symbols import CodePath, Constants, Expression, Line, UnrecordableError

WARM_UP_ROW_COUNT = 200
"""A smaller log is read faster than a path is recorded and compiled."""
MIN_SAMPLE_INTERVAL, SAMPLE_INTERVAL_GROWTH = 16, 1.0
"""In rows that no path covers. The growth with each sample bounds the cost for a log that has no common shapes."""
_MAX_PATH_COUNT = 512
_MAX_LINE_COUNT = 2000
_COMPILATION_BACKOFF = 1.5

type _Tree = dict[Line, _Tree]
"""The paths, merged where they start with the same lines."""


class _Effect(NamedTuple):
    method: str
    """As source, such as `reader.context.notices.add`."""
    arguments: list[Expression]

    def format_call(self) -> str:
        return f"{self.method}({', '.join(argument.source for argument in self.arguments)})"


class _StateRecorder:
    """Stands in for a mutable member of a reader, such as its context. A method call is recorded and not made."""

    __slots__ = ("_effects", "_path", "_read_member", "_source", "_target")

    def __init__(
        self,
        source: str,
        target: object,
        path: CodePath,
        read_member: Callable[[str, Any], Any],
        effects: list[_Effect],
    ) -> None:
        self._source, self._target, self._path = source, target, path
        self._read_member, self._effects = read_member, effects

    def __getattr__(self, name: str) -> Any:
        source, member = f"{self._source}.{name}", getattr(self._target, name)
        if isinstance(member, str | int) or (isinstance(member, Struct) and member.__struct_config__.frozen):
            return self._read_member(source, member)
        return _StateRecorder(source, member, self._path, self._read_member, self._effects)

    def __call__(self, *arguments: object) -> _StateRecorder:
        """Record the call. Its result is not known, so what is returned fails in any use."""
        self._effects.append(_Effect(self._source, list(map(self._path.build_expression, arguments))))
        return _StateRecorder(self._source, None, self._path, self._read_member, self._effects)

    def __bool__(self) -> bool:
        raise UnrecordableError

    def __eq__(self, other: object) -> bool:
        raise UnrecordableError


class Specializer:
    """The compiled form of one method, for every reader in this process."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._parameters = [f"a{index}" for index in range(method.__code__.co_argcount - 1)]
        self._lock = Lock()
        self.compiled = FunctionType((lambda: None).__code__, {"__builtins__": __builtins__})
        """It stays the same function, whose code is replaced, so that a row takes no call of a wrapper."""
        self.reset()

    def reset(self) -> None:
        """Discard every path."""
        self._constants = Constants(self.compiled.__globals__)
        self._tree: _Tree = {}
        self._has_new_paths = False
        self._next_sample_row, self._next_compilation_sample = WARM_UP_ROW_COUNT, 0.0
        self._compile_paths()
        self.uncovered_row_count = self.sample_count = self.path_count = 0

    def read_uncovered_row(self, reader: object, *row: object) -> Any:
        """Return the method's result for a row that no path covers, and sometimes add the row's path."""
        self.uncovered_row_count += 1
        if self.uncovered_row_count >= self._next_sample_row and self.path_count < _MAX_PATH_COUNT:
            with self._lock:
                self._sample_row(reader, row)
        return self._method(reader, *row)

    def _sample_row(self, reader: object, row: Sequence[object]) -> None:
        self.sample_count += 1
        self._next_sample_row = (
            self.uncovered_row_count + MIN_SAMPLE_INTERVAL + int(self.sample_count * SAMPLE_INTERVAL_GROWTH)
        )
        with suppress(Exception):  # A bad row, or an operation that a symbol does not support.
            self._add_path(self._record_path(reader, row))
        is_due = self.sample_count >= self._next_compilation_sample or self.path_count == _MAX_PATH_COUNT
        if self._has_new_paths and is_due:
            self._has_new_paths, self._next_compilation_sample = False, self.sample_count * _COMPILATION_BACKOFF
            with suppress(SyntaxError, MemoryError, RecursionError):  # The compiler limits the depth of nesting.
                self._compile_paths()

    def _record_path(self, reader: object, row: Sequence[object]) -> list[Line]:
        """Return the lines that read rows like `row`. They are checked against a run of the method without symbols."""
        path, plain_path = CodePath(self._constants), CodePath(Constants({}))
        probe, effects = _create_probe(reader, path, path.add_variable)
        result = path.build_expression(path.run(self._method, probe, *map(path.add_input, self._parameters, row)))
        probe, expected_effects = _create_probe(reader, plain_path, lambda _, value: value)
        expected = plain_path.build_expression(self._method(probe, *row))
        is_faithful = _list_values(result, effects) == _list_values(expected, expected_effects)
        if not is_faithful or len(path.lines) > _MAX_LINE_COUNT:
            raise UnrecordableError
        statements = [*map(_Effect.format_call, effects), f"return {result.source}"]
        return [*path.lines, Line("; ".join(statements), is_guard=False)]

    def _add_path(self, lines: Iterable[Line]) -> None:
        node, is_new = self._tree, False
        for line in lines:
            is_new, node = line not in node, node.setdefault(line, {})
        self.path_count += is_new
        self._has_new_paths |= is_new

    def _compile_paths(self) -> None:
        parameters = ", ".join(("reader", *self._parameters))
        source = [
            f"def read_row({parameters}):",
            " try:",
            "  while True:",
            *_format_tree(self._tree, "   "),
            "   break",
            " except Exception:",
            "  pass",
            f" return read_uncovered_row({parameters})",
        ]
        namespace = self.compiled.__globals__
        namespace["read_uncovered_row"] = self.read_uncovered_row
        exec(compile("\n".join(source), f"<{self._method.__qualname__}>", "exec"), namespace)
        self.compiled.__code__ = namespace["read_row"].__code__


def specialize[ReaderT, **P, R](
    method: Callable[Concatenate[ReaderT, P], R],
) -> Callable[Concatenate[ReaderT, P], R]:
    """Return `method`, compiled for the kinds of row that it is often given.

    `core.symbols` says what the method may do with its arguments, which are positional. It may read the strings,
    integers and frozen structs among the reader's members, and call their methods for effect. Those calls are made
    last, and must not raise. The method must not assign to a member.
    """
    specializer = Specializer(method)
    read_row = update_wrapper(specializer.compiled, method)
    read_row.specializer = specializer  # type: ignore[attr-defined]
    return cast("Callable[Concatenate[ReaderT, P], R]", read_row)


def _create_probe(reader: object, path: CodePath, read_member: Callable[[str, Any], Any]) -> tuple[Any, list[_Effect]]:
    """Return a copy of `reader` that changes nothing, and the list in which it records its calls to its members."""
    probe, effects = copy(reader), list[_Effect]()
    state = _StateRecorder("reader", reader, path, read_member, effects)
    vars(probe).update({name: getattr(state, name) for name in vars(reader)})
    return probe, effects


def _list_values(result: Expression, effects: Iterable[_Effect]) -> list[object]:
    return [result.value, *((effect.method, [part.value for part in effect.arguments]) for effect in effects)]


def _format_tree(node: _Tree, indent: str) -> Iterator[str]:
    """Yield the source of the paths from `node`. The first to be recorded, which is the most common, is not nested."""
    while node:
        (line, node), *other_branches = node.items()
        if not line.is_guard:
            yield indent + line.source
            continue
        yield f"{indent}if not ({line.source}):"
        for other_line, other_node in other_branches:
            yield f"{indent} if {other_line.source}:"
            yield from _format_tree(other_node, f"{indent}  ")
        yield f"{indent} break"
