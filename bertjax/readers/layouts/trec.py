"""Read TREC's tagged documents and topics."""

import html
import re
from collections.abc import Iterable, Iterator

from bertjax.base.errors import BertjaxError
from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import Row, row_of
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.sources import Source

_RECORD = re.compile(r"<(doc|top|topic|query(?=>\s*<|\s+\w+=))[\s>]", re.IGNORECASE)
_AFTER_PROSE = re.compile(r"^<(top|doc)>\s*<(?:num|docno|head)>", re.IGNORECASE | re.MULTILINE)
_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
_MARKUP = re.compile(r"<[^<>]*>|<!DOCTYPE[^<>\[]*\[|\]\s*>")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)(?:\]\]>|$)", re.DOTALL)
_NOT_TEXT = re.compile(r"<(docno|docid|dochdr)>.*?</\1>", re.IGNORECASE | re.DOTALL)
_OPENING = re.compile(r"<([A-Za-z][\w-]*+)[^<>]*>\s*(?:(?:Number|Topic|Description|Narrative):)?")
_ID_ATTRIBUTE = re.compile(r"""\b(?:number|num|id|docno)\s*=\s*["']?([^"'\s>]*)""", re.IGNORECASE)
_IDS = ("docno", "num", "number", "qid", "identifier", "docid", "id")


def is_tagged(source: Source) -> bool:
    """Say whether the source's records are elements such as `<DOC>` or `<top>`."""
    return _record_tag(source) is not None


def tagged_rows(source: Source, data: DataConfig) -> Iterator[Row]:
    """Yield rows that each have an `id`. A document has a `text`, and a topic has a column for each of its fields."""
    tag = _record_tag(source)
    assert tag is not None
    for origin, element in _elements(source, tag):
        opening, _, body = element.partition(">")
        body = _CDATA.sub(lambda section: html.escape(section[1]), body)
        columns = _document(opening, body) if tag == "doc" else _topic(opening, body)
        yield row_of(origin, columns, data)


def _document(opening: str, body: str) -> dict[str, str]:
    return {"id": _record_id(opening, _fields(body, only=_IDS)), "text": _plain(_NOT_TEXT.sub(" ", body))}


def _topic(opening: str, body: str) -> dict[str, str]:
    fields = _fields(body, only=None)
    topic_id = _record_id(opening, fields)
    if "querytweettime" in fields:  # the Microblog track's topic MB001 is judged as 1
        topic_id = topic_id.removeprefix("MB")
    if re.fullmatch(r"0\d+", topic_id) and "num" in fields:  # and topic 051 as 51
        topic_id = topic_id.lstrip("0") or "0"
    fields.pop("qid", None)
    if not fields:
        fields["query"] = _plain(body)
    return fields | {"id": topic_id}


def _record_id(opening: str, fields: dict[str, str]) -> str:
    """Return the id that is one of the record's fields, or else an attribute of its opening tag."""
    for key in _IDS:
        if fields.get(key):
            return fields[key]
    attribute = _ID_ATTRIBUTE.search(opening)
    return attribute[1] if attribute else ""


def _record_tag(source: Source) -> str | None:
    """Return the name of the first element that holds a record, after any declaration and enclosing elements."""
    head = "".join(_uncommented(source.head.splitlines(keepends=True))).lstrip()
    record = _RECORD.search(head)
    if record and head.startswith("<") and not _MARKUP.sub("", head[: record.start()]).strip():
        return record[1].lower()
    record = _AFTER_PROSE.search(head)
    if record:
        return record[1].lower()
    if head.startswith("<?xml"):
        remedy = "give a table with the columns id and text"
        raise BertjaxError(f"{source.name} is XML with no <doc>, <top>, <topic> or <query> at its start; {remedy}")
    return None


def _fields(body: str, only: Iterable[str] | None) -> dict[str, str]:
    """Return the text of each element in the body. One ends where it is closed or, in older files, at the next tag."""
    fields: dict[str, str] = {}
    closed = set(re.findall(r"</([\w-]+)>", body))
    for opening in _OPENING.finditer(body):
        name = opening[1].lower()
        if name in fields or (only is not None and name not in only):
            continue
        end = body.find(f"</{opening[1]}>", opening.end()) if opening[1] in closed else -1
        if end < 0:
            following = _TAG.search(body, opening.end())
            end = following.start() if following else len(body)
        fields[name] = _plain(body[opening.end() : end])
    return fields


def _elements(source: Source, tag: str) -> Iterator[tuple[str, str]]:
    """Yield the origin and the whole markup of each element that has this tag."""
    opening = re.compile(rf"<{tag}[\s>]", re.IGNORECASE)
    after_closing = re.compile(rf"(?<=</{tag}>)", re.IGNORECASE)
    origin = ""
    parts: list[str] = []
    size = 0
    for number, line in enumerate(_uncommented(source.lines()), 1):
        for part in after_closing.split(line):
            start = opening.search(part)
            if start:
                if parts:
                    raise BertjaxError(f"{origin}: <{tag}> is not closed")
                origin = f"{source.name}:{number}"
                part = part[start.start() :]
            elif not parts:
                continue
            parts.append(part)
            size += len(part)
            if size > RECORD_LIMIT:
                raise too_long(origin)
            if part.lower().endswith(f"</{tag}>"):
                yield origin, "".join(parts)
                parts = []
                size = 0
    if parts:
        raise BertjaxError(f"{origin}: <{tag}> is not closed")


def _uncommented(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines without comments. A crawled page may leave one open, so the end of its document ends it too."""
    is_comment = False
    for line in lines:
        if not is_comment and "<!--" not in line:
            yield line
            continue
        kept = []
        for part in re.split(r"(<!--|-->|</DOC>)", line):
            if part == "<!--" or (is_comment and part == "-->"):
                is_comment = part == "<!--"
                kept.append(" ")
            elif not is_comment or part == "</DOC>":
                is_comment = False
                kept.append(part)
        yield "".join(kept)


def _plain(text: str) -> str:
    """Return the text without tags or entities, and with single spaces."""
    return " ".join(html.unescape(_TAG.sub(" ", text)).split())
