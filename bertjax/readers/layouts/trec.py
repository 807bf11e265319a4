"""TREC's tagged documents and topics."""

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
_CDATA = re.compile(r"<!\[CDATA\[(.*?)(?:\]\]>|$)", re.DOTALL)
_NOT_TEXT = re.compile(r"<(docno|docid|dochdr)>.*?</\1>", re.IGNORECASE | re.DOTALL)
_OPENING = re.compile(r"<([A-Za-z][\w-]*+)[^<>]*>\s*(?:(?:Number|Topic|Description|Narrative):)?")
_ID_ATTRIBUTE = re.compile(r"""\b(?:number|num|id|docno)\s*=\s*["']?([^"'\s>]*)""", re.IGNORECASE)
_IDS = ("docno", "num", "number", "qid", "identifier", "docid", "id")


def is_tagged(source: Source) -> bool:
    return _record_tag(source) is not None


def tagged_rows(source: Source, data: DataConfig) -> Iterator[Row]:
    """Each has an `id`. A document has a `text`, and a topic has a column for each of its fields."""
    tag = _record_tag(source)
    assert tag is not None
    for origin, element in _elements(source, tag):
        opening, _, body = element.partition(">")
        body = _CDATA.sub(lambda data: html.escape(data[1]), body)
        fields = _fields(body, _IDS if tag == "doc" else None)
        name = next((fields[key] for key in _IDS if fields.get(key)), "".join(_ID_ATTRIBUTE.findall(opening)[:1]))
        if tag == "doc":
            yield row_of(origin, {"id": name, "text": _plain(_NOT_TEXT.sub(" ", body))}, data)
            continue
        if "querytweettime" in fields:  # the Microblog track's topic MB001 is judged as 1
            name = name.removeprefix("MB")
        if re.fullmatch(r"0\d+", name) and "num" in fields:  # and topic 051 as 51
            name = name.lstrip("0") or "0"
        fields = {key: text for key, text in fields.items() if key != "qid"} or {"query": _plain(body)}
        yield row_of(origin, fields | {"id": name}, data)


def _record_tag(source: Source) -> str | None:
    """The first element that holds a record, after any declaration, comments and enclosing elements."""
    head = "".join(_uncommented(source.head.splitlines(keepends=True))).lstrip()
    found = _RECORD.search(head) if head.startswith("<") else None
    if found is None or re.sub(r"<[^<>]*>|<!DOCTYPE[^<>\[]*\[|\]\s*>", "", head[: found.start()]).strip():
        found = _AFTER_PROSE.search(head)
    if found is None and head.startswith("<?xml"):
        remedy = "give a table with the columns id and text"
        raise BertjaxError(f"{source.name} is XML with no <doc>, <top>, <topic> or <query> at its start; {remedy}")
    return found[1].lower() if found else None


def _fields(body: str, only: Iterable[str] | None) -> dict[str, str]:
    """A field ends where it is closed or, in TREC's older files, at the next tag."""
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
    opening, closing = re.compile(rf"<{tag}[\s>]", re.IGNORECASE), re.compile(rf"(?<=</{tag}>)", re.IGNORECASE)
    origin, parts, size = "", list[str](), 0
    for number, line in enumerate(_uncommented(source.lines()), 1):
        for part in closing.split(line):
            if start := opening.search(part):
                if parts:
                    raise BertjaxError(f"{origin}: <{tag}> is not closed")
                origin = f"{source.name}:{number}"
                part = part[start.start() :]
            elif not parts:
                continue
            parts.append(part)
            if (size := size + len(part)) > RECORD_LIMIT:
                raise too_long(origin)
            if part.lower().endswith(f"</{tag}>"):
                yield origin, "".join(parts)
                parts, size = [], 0
    if parts:
        raise BertjaxError(f"{origin}: <{tag}> is not closed")


def _uncommented(lines: Iterable[str]) -> Iterator[str]:
    """A crawled page may leave a comment open, so the end of its document ends one too."""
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
    return " ".join(html.unescape(_TAG.sub(" ", text)).split())
