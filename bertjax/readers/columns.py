"""Rows of cells, and which column holds what."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from bertjax.base.errors import BertjaxError, some
from bertjax.core.data_config import DataConfig
from bertjax.readers import cells

TEXTS = (
    *("text", "sentence", "utterance", "question", "query", "review", "content", "message"),
    *("comment_text", "comment", "tweet", "document"),
)
PAIRS = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("#1_string", "#2_string"),
    ("query", "passage"),
    ("query", "document"),
)
MATCHES = (("anchor", "positive"), ("query", "positive"), ("question", "answer"), ("query", "answer"), *PAIRS)
ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "positives", "pos")
LABELS = (
    *("label", "gold_label", "labels", "category", "class", "intent", "target", "sentiment"),
    *("quality", "is_duplicate"),
)
LABEL_SETS = ("labels", *LABELS, "tags", "categories")
SCORES = ("score", "similarity", "similarity_score", "relatedness_score", "label", "target", "rating", "quality")
PROMPTS = ("context", "premise", "question")
OPTIONS = ("choices", "options", "endings")
CORRECT = ("label", "answer", "answer_key", "correct")
WORDS = ("tokens", "words")
SENTENCE_IDS = ("sentence_id", "sentence_idx", "sent_id", "sentence #", "sentence")
TAGS = ("ner_tags", "tags", "labels", "label", "entities", "spans")
CONTEXTS = ("context", "passage", "paragraph", "context_text")
ANSWERS = ("answers", "answer", "answer_text")

# Problems that are no errors.
EMPTY = "the row is empty"
REPEATED = "the row repeats the header"
REJECTED = "the task was rejected or ignored"
NO_POSITIVE = "the query has no positive passage"

Fields = Mapping[str, Any]
"""A row's cells by their names"""
Wanted = Literal["label", "score", "labels", "entities", "positives", "id"]
"""What goes with a text: one class, a number, any number of classes, parts of it, texts that match it, or its id"""

OPTION = re.compile(r"(?:choice|option|ending|answer)(\d+|[a-h])")
NEGATIVE = re.compile(r"(?:hard)?(?:negatives?|neg$)(\d*)")


def canonical(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence1` are one name."""
    return re.sub(r"[\s_\ufeff-]", "", name.casefold())


_USUAL = frozenset(
    canonical(name)
    for names in (TEXTS, *MATCHES, LABEL_SETS, SCORES, PROMPTS, OPTIONS, WORDS, TAGS, CONTEXTS, ANSWERS, SENTENCE_IDS)
    for name in names
)


def given_columns(data: DataConfig) -> list[str]:
    return [column for column in (data.text, data.text_pair, data.label) if column is not None]


def is_column_name(cell: str, data: DataConfig) -> bool:
    """Whether this looks like a header's cell. No task enters into it, so all of them see the same rows."""
    name = canonical(cell[:200])
    is_given = not name.isdecimal() and name in map(canonical, given_columns(data))
    return is_given or name in _USUAL or bool(OPTION.fullmatch(name))


class MissingColumn(BertjaxError):
    """Which is the fault of the settings and not of a row, if no row has the column."""


class Columns:
    """The names that many rows share, with the user's choices among them."""

    def __init__(self, names: Sequence[str], data: DataConfig, first_row: Sequence[str] | None = None) -> None:
        """`first_row` is given for a table that has no header."""
        self.names, self.data, self._first_row = names, data, first_row
        self.canonical = [canonical(name) for name in names]
        self.find = functools.cache(self._find)

    def _find(self, usual: Sequence[str], given: str | None = None) -> int | None:
        if given is not None and self.names.count(given) == 1:
            return self.names.index(given)
        for wanted in map(canonical, usual if given is None else [given]):
            if self.canonical.count(wanted) > 1:
                raise MissingColumn(f"more than one column is called {wanted!r}")
            if wanted in self.canonical:
                return self.canonical.index(wanted)
        if given is None:
            return None
        if given.isdecimal() and 1 <= int(given) <= len(self.names):
            return int(given) - 1
        raise self.missing(f"column {given!r}", "check the column's name, number or path")

    def need(self, key: str, usual: Sequence[str], what: str | None = None) -> int:
        """The column that `data.KEY` names, or else the first with a usual name."""
        index = self.find(usual, getattr(self.data, key))
        if index is None:
            way = "name" if self._first_row is None else "number"
            raise self.missing(f"{what or key} column", f"set data.{key} to its {way}")
        return index

    def missing(self, what: str, remedy: str) -> BertjaxError:
        if self._first_row is None:
            return MissingColumn(f"no {what} among {some(self.names, 12)}; {remedy}")
        row = some((cell[:40] for cell in self._first_row), 12)
        return MissingColumn(f"no {what} is evident in a table with no header, which starts {row}; {remedy}")

    def pair(self, usual: Sequence[tuple[str, str]]) -> tuple[int, ...]:
        """The columns of a text, and of a second one if there is any."""
        if self.data.text is None and self.data.text_pair is None:
            for names in usual:
                if all(canonical(name) in self.canonical for name in names):
                    return tuple(self.need("text", (name,)) for name in names)
        first = self.need("text", TEXTS)
        return (first,) if self.data.text_pair is None else (first, self.need("text_pair", ()))

    @functools.cached_property
    def texts(self) -> tuple[int, ...]:
        return self.pair(PAIRS)

    def numbered(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns whose names match, in the order of the number or letter that the pattern captures."""
        matches = ((pattern.fullmatch(name), index) for index, name in enumerate(self.canonical))
        return [index for _, index in sorted((match[1].zfill(9), index) for match, index in matches if match)]


columns_of = functools.lru_cache(Columns)


class Row(NamedTuple):
    origin: str
    columns: Columns = Columns((), DataConfig())
    cells: Sequence[Any] = ()
    problem: str = ""
    """Why it cannot be read. It stays among the others, so that answers can line up with the rows."""

    @property
    def fields(self) -> Fields:
        return dict(zip(self.columns.names, self.cells, strict=False))

    def text(self, index: int) -> str:
        return cells.text(self.cells[index], self.columns.names[index])

    def label(self, usual: Sequence[str], what: str = "label") -> Any:
        return self.cells[self.columns.need("label", usual, what)]

    def get(self, *usual: str) -> Any:
        index = self.columns.find(usual)
        return None if index is None else self.cells[index]


def row_of(origin: str, fields: Fields, data: DataConfig) -> Row:
    return Row(origin, columns_of(tuple(map(str, fields)), data), tuple(fields.values()))
