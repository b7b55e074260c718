"""The interface that a log format implements, and the context that it reads in."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, tzinfo
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict

from msgspec import MsgspecError, Struct
from msgspec.structs import replace
lazy import polars as pl

from cachebill.core.call import Call
from cachebill.core.call_buffer import CallBuffer
from cachebill.core.problems import BadRowError, FailedCallError, Gap, Problem
from cachebill.core.tree import PrefixTree
from cachebill.logs.joins import Joins
from cachebill.logs.sessions import SessionFacts
from cachebill.rates.catalog import Catalog

if TYPE_CHECKING:
    from cachebill.providers.prompts import PromptReader

MAX_PROBLEMS = 1000
"""Problems beyond this number are counted but not stored."""
MIXED_KEYS_GAP = Gap(
    "recordings made with different fingerprint keys, whose prompts cannot be compared",
    "Record with one key, or analyze the recordings separately.",
)


class TableOptions(TypedDict, total=False):
    """The fields of `ReadSettings` that may differ from table to table."""

    columns: Mapping[str, str]
    input_includes_cache: bool | None
    day_first: bool | None
    default_model: str


class ReadSettings(Struct, frozen=True):
    """The options that affect how a row is read."""

    source: str = ""
    """The name of the format; empty to detect it from the content."""
    for_bill: bool = False
    """A bill needs no prompts, and only a bill needs the costs that a logger computed."""
    columns: Mapping[str, str] = {}
    """For tables: the column name of each field, as `--map` gives it."""
    input_includes_cache: bool | None = None
    """For tables whose rows do not show it."""
    day_first: bool | None = None
    """For tables whose dates do not show whether 03/04/2027 is in April."""
    table_options: Mapping[str, TableOptions] = {}
    """By file name."""
    catalog: Catalog | None = None
    default_model: str = ""
    """The model of calls whose log names none."""
    zone: tzinfo = UTC
    """The time zone in which a date-only row must keep its day."""

    @property
    def reads_prompts(self) -> bool:
        return not self.for_bill

    def select_file(self, name: str) -> Self:
        """Return the settings for the file `name`."""
        return replace(self, **self.table_options[name]) if name in self.table_options else self


class Page(Struct, frozen=True, order=True):
    """One response of a paginated API. It covers [`start`, `end`), in Unix seconds or page numbers; 0 if unknown."""

    series: str
    """The name of the API, for a message; empty if the page does not show it."""
    has_next: bool
    start: float = 0
    end: float = 0
    record_count: int = 0
    total_count: int = 0
    """The number of records in all pages, where the API gives it."""
    digest: int = 0
    """Of the first record, which distinguishes pages with the same counts."""

    def lacks_successor(self, pages: Collection[Page]) -> bool:
        """Return whether `pages` lack one that this page says exists."""
        if self.total_count:
            return sum(page.record_count for page in pages if page.series == self.series) < self.total_count
        return self.has_next and not any(map(self._is_followed_by, pages))

    def _is_followed_by(self, other: Page) -> bool:
        """Return whether `other` continues or ends this page's series. An opaque cursor shows only the latter."""
        is_adjacent = other.series in (self.series, "") and other.start <= self.end <= other.end
        return is_adjacent and (other.end > self.end or not other.has_next)


class Items(Struct):
    """The records or spans of one row, such as an API page."""

    count: int = 0
    skipped_numbers: dict[int, int] = {}
    """By its index among the problems, the number with which each skipped item was reported."""


class ParseContext:
    """The location of the row being read, and everything other than calls that reading produces."""

    def __init__(self, settings: ReadSettings, tree: PrefixTree | None = None) -> None:
        self.settings = settings
        self.tree = PrefixTree() if tree is None else tree
        self.hashes_requests = True
        """Whether to set `Call.request_digest`, which only deduplication uses."""
        self.file = ""
        self.path = ""
        """Where `file` can be opened, which differs for a member of an archive."""
        self.line = 0
        self.problems: list[Problem] = []
        self.problem_count = 0
        self.items = Items()
        """Of the last row that had any."""
        self.notices: set[str] = set()
        """Sentences about the log as a whole, such as an assumption that was made."""
        self.links: list[tuple[int, int]] = []
        """Pairs of ids: rows with the first duplicate the call with the second, if that call is in the log."""
        self.session_facts = SessionFacts()
        self.joins = Joins()
        self.gaps: dict[Gap, tuple[str, int]] = {}
        """The file and line at which each gap was first seen."""
        self.pages: dict[Page, str] = {}
        """The file of each API page."""
        self.fingerprint_keys: dict[str, tuple[str, int]] = {}
        """By key id, the file and line at which each key of a recording was first seen."""
        self.omitted_files: list[str] = []
        """Files that may hold calls and were not read to their end."""
        self.skipped = 0
        self.failed = 0
        """The number of skipped rows that describe a request that was not billed."""
        self.duplicates = 0
        """The number of rows that a reader itself found to be duplicates. Calls that share an `id` are merged later."""

    @cached_property
    def prompt_reader(self) -> PromptReader:
        """The parser of request bodies into `tree`. A format uses it only if `settings.reads_prompts` is set."""
        from cachebill.providers.prompts import PromptReader

        return PromptReader(self.tree, self.settings.catalog)

    def report_problem(self, message: str, line: int | None = None) -> None:
        """Report a problem in a row that is still billed."""
        self.problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem(self.file, self.line if line is None else line, message))

    def report_gap(self, subject: str, remedy: str = "", line: int | None = None) -> None:
        """Mark the total incomplete, because `subject` was seen and not understood or is known to be missing."""
        self.gaps.setdefault(Gap(subject, remedy), (self.file, self.line if line is None else line))

    def report_page(self, series: str, has_next: bool, start: float = 0, end: float = 0) -> None:
        """Record an API page, the last one too. One that `has_next` is a gap unless its successor is in any input."""
        self.pages.setdefault(Page(series, has_next, start, end), self.file)

    def omit_file(self, reason: str, line: int = 0) -> None:
        """Mark the total incomplete, because the current file cannot be read, at all or from `line` on."""
        self.omitted_files.append(self.file)
        self.report_problem(reason, line)

    def skip_row(self, reason: str | Exception, line: int | None = None) -> None:
        """Report a row, or one of the calls in a row, that cannot be billed."""
        self.skipped += 1
        self.failed += isinstance(reason, FailedCallError)
        self.report_problem(str(reason), line)

    def read_items[T](self, items: Iterable[T], read_item: Callable[[T], Iterable[Call]]) -> list[Call]:
        """Return the calls in the `items` of one row. An invalid item is skipped, and reported with its number."""
        calls: list[Call] = []
        number, skipped_numbers = 0, {}
        for number, item in enumerate(items, 1):
            try:
                calls += read_item(item)
            except (BadRowError, MsgspecError, UnicodeError) as error:
                skipped_numbers[self.problem_count] = number
                self.failed += isinstance(error, FailedCallError)
                self.skip_row(f"{format_item_prefix(number)}{error}")
        self.items = Items(number, skipped_numbers)
        return calls


def format_item_prefix(number: int) -> str:
    return f"item {number}: "


class Reader:
    """One log format. An instance reads one file, or one split of it, and may keep state from row to row.

    A row is the JSON text of a line, of an element of a top-level array, or of a whole document. A row of a CSV, Excel
    or Parquet table is a JSON object too, keyed by the header.
    """

    is_splittable: ClassVar[bool] = True
    """A long file may be split between lines and read in parallel."""
    has_independent_rows: ClassVar[bool] = True
    """A split loses nothing, so even a short file is split to use every core."""
    avoids_forked_workers: ClassVar[bool] = False
    """Even its JSON rows are read with Polars, or its result takes too long to copy from a worker."""

    def __init__(self, context: ParseContext) -> None:
        self.context = context

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        """Return whether `row`, with or without a call in it, shows that its file is in this format."""
        raise NotImplementedError

    @classmethod
    def can_split_file(cls, path: str, settings: ReadSettings) -> bool:
        """Return whether the plain local file at `path` may be split between lines."""
        return cls.is_splittable

    @staticmethod
    def can_end_split(row: bytes) -> bool:
        """Return whether the rows after `row` can be read without those before it."""
        return True

    def read(self, row: bytes) -> Iterable[Call]:
        """Return the calls in `row`. The caller sets their `file`, and the `line` of those that have none.

        Raising `BadRowError` or a msgspec error skips the row; any other `CachebillError` abandons the file.
        """
        raise NotImplementedError

    def read_frame(self, frame: pl.DataFrame) -> Iterable[pl.DataFrame]:
        """Read by columns what can be, from a batch of a table, and yield the rows that `read` must take."""
        return (frame,)

    def add_tables(self, buffer: CallBuffer) -> None:
        """Add the calls that were read by columns to `buffer`, which holds the other calls of the file."""

    def flush_calls(self) -> Iterable[Call]:
        """Return the calls that were buffered until the last row."""
        return ()


class FileReader(Reader):
    """A format that opens its file by path, such as an SQLite database. It is listed in `FILE_FORMATS`."""

    @staticmethod
    def matches_format(row: dict[str, Any]) -> bool:
        return False

    @staticmethod
    def matches_file(path: str, header: bytes) -> bool:
        """Return whether the local file at `path`, which starts with `header`, is in this format."""
        raise NotImplementedError

    def read_file(self, path: str) -> Iterable[Call]:
        """Return the calls in the file. Raising `CachebillError` or `OSError` abandons the rest of it."""
        raise NotImplementedError
