"""Questions whose answers are spans of a context."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import ANSWERS, CONTEXTS, Row, canonical, row_of
from bertjax.readers.rows import to_records
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import read_rows


class Question(NamedTuple):
    question: str
    context: str
    id: str | None = None


class Answer(NamedTuple):
    text: str
    start: int
    """`context[start:]` starts with `text`; or -1, for another wording of the answer, which only scoring uses"""


def read_questions(files: Inputs, data: DataConfig, *, labelled: bool) -> Iterator[Record]:
    """Each label is a tuple of the right answers. It is empty if the context has none."""
    for source in find_sources(files, data.encoding):
        yield from _questions_in(source, data, labelled)


def _questions_in(source: Source, data: DataConfig, labelled: bool) -> Iterator[Record]:
    looked_up = absent = 0

    def convert(row: Row) -> tuple[Question, tuple[Answer, ...] | None]:
        nonlocal looked_up, absent
        question = row.text(row.columns.need("text", ("question", "query", "query_text"), "question"))
        context = row.text(row.columns.need("text_pair", CONTEXTS, "context"))
        key = row.get("id", "qid", "question_id", "query_id")
        asked = Question(question, context, None if cells.is_empty(key) else cells.text(key, "id"))
        if not labelled:
            return asked, None
        stated = [(cells.text(text, "answer"), start) for text, start in _stated_answers(row, context)]
        given = [(text, _start(start)) for text, start in stated if text.strip()]
        answers = tuple(_locate(text, start, context) for text, start in given)
        if answers and all(answer.start < 0 for answer in answers):
            raise BertjaxError(
                f"the answer {cells.shown(given[0][0])} is not in its context; copy it from there exactly"
            )
        looked_up += sum(0 <= answer.start != start for answer, (_, start) in zip(answers, given, strict=True))
        absent += sum(answer.start < 0 for answer in answers)
        return asked, tuple(sorted(answers, key=lambda answer: answer.start < 0))

    rows = _one_question_a_row(read_rows(source, data, labelled, _name_parts), data)
    yield from to_records(source, rows, data, labelled, convert)
    if absent:
        notice(f"{source.name}: {absent} further answers are not in their contexts, and count only in the scores")
    if looked_up:
        notice(f"{source.name}: {looked_up} answers had no start or a wrong one, and were looked up in their contexts")


def _name_parts(item: Sequence[Any], labelled: bool) -> dict[str, Any]:
    if len(item) != 2 + labelled:
        raise BertjaxError("(question, context, answer)" if labelled else "(question, context)")
    return dict(zip(("question", "context", "answer"), item, strict=False))


def _one_question_a_row(rows: Iterable[Row], data: DataConfig) -> Iterator[Row]:
    """SQuAD's articles have paragraphs, and those have questions."""
    for row in rows:
        fields = dict(row.fields)
        key = "qas" if "qas" in fields else "paragraphs"
        if key not in fields:
            yield row
            continue
        parts = fields.pop(key)
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            yield Row(row.origin, problem=f"{key!r} is {cells.shown(parts)}, not a list of objects")
            continue
        contexts = set(map(canonical, (*CONTEXTS, data.text_pair or "context")))
        shared = {name: cell for name, cell in fields.items() if canonical(name) in contexts}
        for number, part in enumerate(parts, 1):
            inner = shared | part
            origin = f"{row.origin}, {'question' if key == 'qas' else 'paragraph'} {part.get('id', number)}"
            yield from _one_question_a_row([row_of(origin, inner, data)], data)


def _stated_answers(row: Row, context: str) -> list[tuple[Any, Any]]:
    """Each answer's text and start, as the input has them."""
    if str(row.get("is_impossible")).lower() in ("true", "1"):
        row.get(*ANSWERS)  # or it would be reported as not read
        return []
    index = row.columns.need("label", ANSWERS, "answer")
    answers = row.cells[index]
    is_span = isinstance(answers, str) and answers != "[]" and answers in context
    if not isinstance(answers, str) or (row.columns.canonical[index] != "answer" and not is_span):
        answers = cells.nested(answers)  # "[1]" is a fair answer
    if isinstance(row.cells[index], Answer):
        return [row.cells[index]]
    if isinstance(answers, dict):
        return _zipped(answers.get("text"), answers.get("answer_start", answers.get("start")))
    if isinstance(answers, list) and all(isinstance(answer, dict | Answer) for answer in answers):
        fields = [answer if isinstance(answer, dict) else answer._asdict() for answer in answers]
        return [(one.get("text"), one.get("answer_start", one.get("start"))) for one in fields]
    return _zipped(answers, row.get("answer_start", "start"))


def _zipped(texts: Any, starts: Any) -> list[tuple[Any, Any]]:
    texts, starts = texts if isinstance(texts, str) else cells.nested(texts), cells.nested(starts)
    if not isinstance(texts, list):
        return [(texts, starts)]
    starts = starts if isinstance(starts, list) else [starts]
    return [(text, starts[index] if index < len(starts) else None) for index, text in enumerate(texts)]


def _start(cell: Any) -> int | None:
    return None if cells.is_empty(cell) else cells.offset(cell, "answer_start")


def _locate(text: str, start: int | None, context: str) -> Answer:
    """The occurrence nearest to `start`."""
    near = max(start or 0, 0)
    for wanted in text, text.strip():
        around = context.rfind(wanted, 0, near + len(wanted)), context.find(wanted, near)
        if found := [place for place in around if place >= 0]:
            return Answer(wanted, min(found, key=lambda place: abs(place - near)))
    return Answer(text, -1)
