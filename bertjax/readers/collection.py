"""A test collection's files: documents, queries and judgements, as BEIR, TREC or any table has them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, notice_once
from bertjax.core.data_config import DataConfig, Inputs, Listed
from bertjax.core.task import Record
from bertjax.readers import cells
from bertjax.readers.columns import ANCHORS, POSITIVES, TEXTS, Row, canonical
from bertjax.readers.layouts.entries import DOCUMENT_IDS, NEGATIVE_IDS, QUERY_IDS, judgement_rows, text_rows
from bertjax.readers.rows import Skipped, to_records, with_skipped
from bertjax.readers.sources import Source, find_sources
from bertjax.readers.tables import read_rows

Qrels = Mapping[str, Mapping[str, int]]
"""For each query's id, the grades of the documents that were judged"""

_DOCUMENTS = ("text", "contents", "content", "passage", "document", "body", "abstract", "context", "answer", *TEXTS)
_QUERIES = ("query", "question", *TEXTS, "query_text", "title")
_PAIRS = (*itertools.product(ANCHORS, POSITIVES), ("question", "answer"))
_GRADES = ("score", "relevance", "rel", "grade", "label", "rating", "judgement", "judgment")


def read_corpus(files: Inputs, data: DataConfig = DataConfig(), id_column: str | None = None) -> dict[str, str]:
    """Texts by their ids. A title goes before its text, as in BEIR, unless `data.text` names the column to read."""
    return _read_texts(files, data, id_column, is_corpus=True)


def read_queries(files: Inputs, data: DataConfig = DataConfig(), id_column: str | None = None) -> dict[str, str]:
    """Texts by their ids."""
    return _read_texts(files, data, id_column, is_corpus=False)


def read_qrels(files: Inputs, data: DataConfig = DataConfig()) -> dict[str, dict[str, int]]:
    """For each query's id, the grades of its documents. Where there is no column of grades, all are 1."""
    return _qrels(_read_judgements(files, data), files)


def _read_judgements(files: Inputs, data: DataConfig) -> Iterator[Record]:
    """Each has the ids of a query, a document and any hard negatives, and the document's grade."""
    data = DataConfig(skip_bad_rows=data.skip_bad_rows, encoding=data.encoding)
    for source in find_sources(files, data.encoding):
        yield from to_records(source, judgement_rows(source, data), data, False, _judgement)


def _qrels(judgements: Iterable[Record], files: Inputs) -> dict[str, dict[str, int]]:
    qrels: dict[str, dict[str, int]] = {}
    for (query, document, *_), grade, origin in judgements:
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
        rows = read_rows(next(sources), DataConfig(), False, lambda item, _: {}, "positives")
        names = next((row.columns for row in rows if row.cells), None)
        if names and (names._first_row is None or "anchor" in names.names) and names.find(DOCUMENT_IDS) is None:
            return any(set(map(canonical, pair)) <= set(names.canonical) for pair in _PAIRS)
    return False


def read_judged(files: Inputs, data: DataConfig) -> Iterator[Record]:
    """The pairs that these judgements make of `data.queries` and `data.corpus`."""
    if not (data.corpus and data.queries):
        raise BertjaxError("judgements hold only ids, so they need both data.corpus and data.queries")
    if data.label:
        raise BertjaxError("data.label does not apply to judgements; call the column of their grades score")
    judgements = list(_read_judgements(files, data))
    qrels = _qrels(judgements, files)
    queries = read_queries(data.queries, data)
    corpus = read_corpus(data.corpus, data)
    check_judged(qrels, list(queries), list(corpus))
    origin = some(map(str, files))
    if irrelevant := sum(grade <= 0 for grades in qrels.values() for grade in grades.values()):
        notice_once(f"{origin}: {irrelevant} judgements have a grade below 1, and make neither pairs nor negatives")
    triples = [one for one in judgements if len(one.text) > 2]
    for query, document, *_ in (one.text for one in triples):
        qrels[query].pop(document, None)
    pairs = (Record(pair, None, origin) for pair in judged_pairs(queries, corpus, qrels))
    return itertools.chain(pairs, _triples(triples, queries, corpus))


def _triples(judgements: Iterable[Record], queries: Mapping[str, str], corpus: Mapping[str, str]) -> Iterator[Record]:
    """One whose query or positive is absent has been named already, as a pair's is."""
    for (query, positive, *negatives), _, origin in judgements:
        if absent := [negative for negative in negatives if negative not in corpus]:
            cause = f"{origin}: the negative {absent[0]!r} is not in the corpus"
            raise BertjaxError(f"{cause}; if it is a grade, add the header query-id, corpus-id, score")
        if query in queries and positive in corpus:
            yield Record((queries[query], *(corpus[name] for name in (positive, *negatives))), None, origin)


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
    names, ids = (_DOCUMENTS, ("id", *DOCUMENT_IDS)) if is_corpus else (_QUERIES, (*QUERY_IDS, "id"))
    say = functools.cache(notice_once)  # which would speak for each row, outside a call

    def convert(row: Row) -> tuple[tuple[str, str], None]:
        columns = row.columns
        if (text_at := columns.find(names, data.text)) is None:
            option = "--corpus-text" if is_corpus else "--query-text"
            raise columns.missing("text column", f"call it text, or in `bertjax search` name it with {option}")
        parts = [row.text(text_at)]
        if data.text_pair is not None:
            parts.append(row.text(columns.need("text_pair", ())))
        if is_corpus and data.text is None and not cells.is_empty(title := row.get("title")):
            parts.insert(0, cells.text(title, "title"))
        if (at := columns.find(ids, id_column)) is None and len(columns.names) > 1:
            say(f"{source.name} has no id column among {some(columns.names, 12)}, so rows are numbered from 0")
        return ("" if at is None else _id(row.cells[at], columns.names[at]), " ".join(filter(None, parts))), None

    return to_records(source, text_rows(source, data, names, ids, id_column), data, False, convert)


def _judgement(row: Row) -> tuple[tuple[str, ...], int]:
    found = [at for names in (QUERY_IDS, DOCUMENT_IDS) if (at := row.columns.find(names)) is not None]
    if len(found) < 2:
        raise row.columns.missing("query's and document's ids", "call the columns query-id, corpus-id and score")
    ids = tuple(_id(row.cells[at], row.columns.names[at]) for at in found)
    if (negatives := row.get(NEGATIVE_IDS)) is not None:
        return (
            *ids,
            *(_id(one, NEGATIVE_IDS) for one in (negatives if isinstance(negatives, list) else [negatives])),
        ), 1
    if (at := row.columns.find(_GRADES)) is None and len(row.cells) > 2:
        raise row.columns.missing("grades", "call their column score, or leave only the two columns of ids")
    return ids, 1 if at is None else cells.offset(row.cells[at], "the grade")


def _id(cell: Any, column: str) -> str:
    """Written text stays as it is, so 007 is not 7. A table of numbers may have made 7.0 of 7."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    name = str(int(cell)) if is_whole else cells.text(cell, column).strip()
    if not name:
        raise BertjaxError(f"{column!r} is empty")
    return name
