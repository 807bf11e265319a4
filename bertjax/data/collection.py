"""A test collection's files: documents, queries and judgements, as BEIR, TREC or any table has them."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, notice_once
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.data.rows import Skipped, to_records, with_skipped
from bertjax.readers import cells
from bertjax.readers.columns import EMPTY, TEXTS, Columns, Row, canonical
from bertjax.readers.layouts import delimited, trec
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import find_layout, read_rows

Qrels = Mapping[str, Mapping[str, int]]
"""For each query's id, the grades of the documents that were judged"""

_DOCUMENT_IDS = ("corpus-id", "doc_id", "document_id", "docno", "passage_id", "pid", "did")
_QUERY_IDS = ("query-id", "qid", "question_id", "topic_id")
_DOCUMENTS = ("text", "contents", "content", "passage", "document", "body", "abstract", "context", "answer", *TEXTS)
_QUERIES = ("query", "question", *TEXTS, "title")
_PAIRS = ("anchor", "positive"), ("query", "positive"), ("query", "pos"), ("question", "answer")
_GRADES = ("score", "relevance", "rel", "grade", "label", "rating", "judgement", "judgment")


def read_corpus(files: Inputs, data: DataConfig = DataConfig(), id_column: str | None = None) -> dict[str, str]:
    """Texts by their ids. A title goes before its text, as in BEIR, unless `data.text` names the column to read."""
    return _read_texts(files, data, id_column, is_corpus=True)


def read_queries(files: Inputs, data: DataConfig = DataConfig(), id_column: str | None = None) -> dict[str, str]:
    """Texts by their ids."""
    return _read_texts(files, data, id_column, is_corpus=False)


def read_qrels(files: Inputs, data: DataConfig = DataConfig()) -> dict[str, dict[str, int]]:
    """For each query's id, the grades of its documents. Where there is no column of grades, all are 1."""
    data, qrels = DataConfig(skip_bad_rows=data.skip_bad_rows, encoding=data.encoding), dict[str, dict[str, int]]()
    for source in find_sources(files, data.encoding):
        for (query, document), grade, origin in to_records(source, _qrels_rows(source, data), data, False, _judgement):
            if (other := qrels.setdefault(query, {}).setdefault(document, grade)) != grade:
                raise BertjaxError(f"{origin}: {document!r} has the grades {other} and {grade} for the query {query!r}")
    if not qrels:
        raise BertjaxError(f"there are no judgements in {some(map(str, files))}")
    return qrels


def check_judged(qrels: Qrels, queries: Sequence[str], documents: Sequence[str]) -> None:
    """Ids that do not meet would only show as a low score."""
    if not (judged := [query for query in queries if query in qrels]):
        raise BertjaxError(f"no query is judged: their ids are {some(queries)}, and the judgements' {some(qrels)}")
    if absent := sorted(qrels.keys() - judged):
        notice(f"{len(absent)} judged queries are not among the queries, and do not count: {some(absent)}")
    named = {document for query in judged for document in qrels[query]}
    if named.isdisjoint(documents):
        ids = f"their ids are {some(documents[:5])}, and the judgements' {some(sorted(named))}"
        raise BertjaxError(f"no document is judged: {ids}")
    relevant = {document for query in judged for document, grade in qrels[query].items() if grade > 0}
    if absent := sorted(relevant.difference(documents)):
        notice(f"{len(absent)} relevant documents are not in the corpus, so they are never found: {some(absent)}")


def judged_pairs(queries: Mapping[str, str], corpus: Mapping[str, str], qrels: Qrels) -> list[tuple[str, ...]]:
    """Each query with each of its relevant documents."""
    return [
        (text, corpus[document])
        for query, text in queries.items()
        for document, grade in qrels.get(query, {}).items()
        if grade > 0 and document in corpus
    ]


def holds_pairs(name: str | Listed, data: DataConfig) -> bool:
    """Whether it has texts under the usual names, as mined pairs do, and not judgements."""
    if name == "-" or Path(str(name)).is_fifo():  # which can be read only once
        return False
    with closing(find_sources([name], data.encoding)) as sources, suppress(BertjaxError):  # type: ignore[type-var]
        rows = read_rows(next(sources), DataConfig(), False, lambda item, _: {})
        names = next((row.columns for row in rows if row.cells), None)
        if names and names._first_row is None and names.find(_DOCUMENT_IDS) is None:
            return any(set(map(canonical, pair)) <= set(names.canonical) for pair in _PAIRS)
    return False


def read_judged(files: Inputs, data: DataConfig) -> Iterator[Record]:
    """The pairs that these judgements make of `data.queries` and `data.corpus`."""
    if not (data.corpus and data.queries):
        raise BertjaxError("judgements hold only ids, so they need both data.corpus and data.queries")
    if data.label:
        raise BertjaxError("data.label does not apply to judgements; call the column of their grades score")
    qrels, queries, corpus = read_qrels(files, data), read_queries(data.queries, data), read_corpus(data.corpus, data)
    check_judged(qrels, list(queries), list(corpus))
    origin = some(map(str, files))
    if irrelevant := sum(grade <= 0 for grades in qrels.values() for grade in grades.values()):
        notice_once(f"{origin}: {irrelevant} judgements have a grade below 1, and make neither pairs nor negatives")
    return (Record(pair, None, origin) for pair in judged_pairs(queries, corpus, qrels))


def _read_texts(files: Inputs, data: DataConfig, id_column: str | None, is_corpus: bool) -> dict[str, str]:
    """A row with no id is known by its number, from 0."""
    what, texts, repeats = "documents" if is_corpus else "queries", dict[str, str](), list[str]()
    sources = find_sources(files, data.encoding)
    records = (record for source in sources for record in read_entries(source, data, id_column, is_corpus))
    for number, record in enumerate(with_skipped(records)):
        if isinstance(record, Skipped):
            continue
        given, text = record.text
        if (name := given or str(number)) in texts:
            if texts[name] != text:
                raise BertjaxError(f"{record.origin}: two different {what} have the id {name!r}")
            repeats.append(name)
        texts[name] = text
    if repeats:
        notice(f"{len(repeats)} {what} come again with the same id and text, and count once: {some(repeats)}")
    if empty := [name for name, text in texts.items() if not text.strip()]:
        notice(f"{len(empty)} {what} have no text: {some(empty)}")
    if not texts:
        raise BertjaxError(f"there are no {what} in {some(map(str, files))}")
    return texts


def read_entries(source: Source, data: DataConfig, id_column: str | None, is_corpus: bool) -> Iterator[Record]:
    """Each one's text is an id, which may be empty, and the text itself."""
    names, ids = (_DOCUMENTS, ("id", *_DOCUMENT_IDS)) if is_corpus else (_QUERIES, (*_QUERY_IDS, "id"))

    def convert(row: Row) -> tuple[tuple[str, str], None]:
        columns = row.columns
        parts = [row.text(columns.need("text", names))]
        if data.text_pair is not None:
            parts.append(row.text(columns.need("text_pair", ())))
        if is_corpus and data.text is None and not cells.is_empty(title := row.get("title")):
            parts.insert(0, cells.text(title, "title"))
        if (at := columns.find(ids, id_column)) is None and len(columns.names) > 1:
            notice_once(f"{source.name} has no id column among {some(columns.names, 12)}, so rows are numbered from 0")
        return ("" if at is None else _id(row, at), " ".join(filter(None, parts))), None

    return to_records(source, _text_rows(source, data, names, ids), data, False, convert)


def _text_rows(source: Source, data: DataConfig, names: Sequence[str], ids: Sequence[str]) -> Iterator[Row]:
    if (layout := find_layout(source, data)) in ("delimited", "text") and trec.is_tagged(source):
        return trec.tagged_rows(source, data)
    if layout in ("delimited", "text") and data.text is None:
        if header := _header(source, ids, names) or (layout == "delimited" and _header(source, names)):
            data = dataclasses.replace(data, text=header[-1])
        elif not _header(source, ids):
            delimiter = delimited.find_delimiter(source, data) if layout == "delimited" else "\t"
            if _has_ids(delimited.preview(source, delimiter)):
                return _fixed_rows(source, delimited.split(source, delimiter), Columns(("id", "text"), data))
    return read_rows(source, data, False, lambda item, _: dict(zip(("id", "text"), item, strict=False)))


def _has_ids(rows: list[list[str]]) -> bool:
    """As MS MARCO's files are: no header, and on each line an id and a text."""
    rows = [_trimmed(row) for row in rows if any(row)]
    ids = {row[0] for row in rows if len(row[0].split()) == 1 and re.search(r"\d", row[0])}
    return delimited.usual_width(rows) == 2 and 2 * len(ids) > len(rows)


def _qrels_rows(source: Source, data: DataConfig) -> Iterator[Row]:
    """With no header, a line is TREC's `query iteration document grade`, or that without its iteration."""
    is_lines = find_layout(source, data) in ("delimited", "text")
    if not is_lines or (header := _header(source, _QUERY_IDS, _DOCUMENT_IDS)):
        query, document = header if is_lines else (_QUERY_IDS[0], _DOCUMENT_IDS[0])
        keys = dataclasses.replace(data, text=query, text_pair=document)  # by which the header is found
        return read_rows(source, keys, False, lambda item, _: dict(zip(("qid", "did", "score"), item, strict=False)))
    lines = [(number, line.split()) for number, line in enumerate(source.lines(), 1)]
    if source.suffix == ".csv" or delimited.usual_width(delimited.preview(source, "\t")) > 2:
        lines = list(delimited.split(source, delimited.find_delimiter(source, data)))
    is_trec = delimited.usual_width(_trimmed(row) for _, row in lines) > 3
    names = ("query-id", "iteration", "corpus-id", "score") if is_trec else ("query-id", "corpus-id", "score")
    return _fixed_rows(source, iter(lines), Columns(names, data))


def _judgement(row: Row) -> tuple[tuple[str, ...], int]:
    found = [at for names in (_QUERY_IDS, _DOCUMENT_IDS) if (at := row.columns.find(names)) is not None]
    if len(found) < 2:
        raise row.columns.missing("query's and document's ids", "call the columns query-id, corpus-id and score")
    if (at := row.columns.find(_GRADES)) is None and len(row.cells) > 2:
        raise row.columns.missing("grades", "call their column score, or leave only the two columns of ids")
    return tuple(_id(row, at) for at in found), 1 if at is None else cells.offset(row.cells[at], "the grade")


def _header(source: Source, *kinds: Sequence[str]) -> list[str]:
    """A name of each kind, from the first line that has them all."""
    for line in source.head.split("\n")[: delimited.TITLE_LINES]:
        written = {canonical(cell.strip(' "')) for cell in re.split(r"[\t,;|]", line)}
        found = [next((name for name in names if canonical(name) in written), "") for names in kinds]
        if all(found):
            return found
    return []


def _fixed_rows(source: Source, lines: Iterator[delimited.RawRow], columns: Columns) -> Iterator[Row]:
    rule = f"with no header, a row must be {', '.join(columns.names)}"
    for number, row in lines:
        row = row[: max(len(_trimmed(row)), len(columns.names))]
        problem = "" if _trimmed(row) else EMPTY
        if not problem and len(row) != len(columns.names):
            problem = f"{rule}, and this one has {len(row)} cells"
        elif not problem and len(row[0].split()) > 1:
            problem = f"{rule}, and {row[0][:40]!r} does not look like an id"
        yield Row(f"{source.name}:{number}", columns, row, problem)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)]


def _id(row: Row, at: int) -> str:
    """Written text stays as it is, so 007 is not 7. A table of numbers may have made 7.0 of 7."""
    cell = row.cells[at]
    if not (name := str(int(cell)) if isinstance(cell, float) and cell.is_integer() else row.text(at).strip()):
        raise BertjaxError(f"{row.columns.names[at]!r} is empty")
    return name
