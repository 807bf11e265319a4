"""Read fastText's lines, in which each word that starts with `__label__` is a label and the rest is the text."""

import re
from collections.abc import Iterator

from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import EMPTY, Columns, Row
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.layouts.annotations import UNANNOTATED
from bertjax.readers.sources import Source

_LABEL = re.compile(r"(?<!\S)__label__([^\s,;]+)(?:\s*,)?(?:\s+|$)")
_UNSPLIT_LABEL = re.compile(r"__label__[^\s,;]+[,;]")
_QUOTED = re.compile(r'"(__label__| )')


def is_fasttext(source: Source) -> bool:
    """Say whether the first line, or most lines, have labels."""
    if "__label__" not in source.head:
        return False
    lines = [line.removeprefix('"') for line in source.head.split("\n")[:1000] if line.strip()]
    labelled = sum(bool(_LABEL.search(line)) for line in lines)
    # doccano starts a text that has no labels with a space, and there may be many.
    counted = sum(not line.startswith(" ") for line in lines)
    return 2 * labelled > counted or bool(_LABEL.match(lines[0]))


def read_fasttext(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    """Yield a row of a text and a list of labels for each line."""
    columns = Columns(("text", "label"), data)
    for origin, line in _lines(source):
        line = line.partition(" __comment__")[0]  # doccano's
        labels = _LABEL.findall(line)
        if not line.strip():
            yield Row(origin, problem=EMPTY)
            continue
        text = _LABEL.sub("", line).strip()
        problem = ""
        if labelled and _UNSPLIT_LABEL.search(text):
            problem = "a label holds a comma or a semicolon; put a space there if the label ends, or else a hyphen"
        elif labelled and not labels:
            problem = UNANNOTATED
        yield Row(origin, columns, (text, labels), problem)


def _lines(source: Source) -> Iterator[tuple[str, str]]:
    """Yield each line after its origin. doccano quotes one that has a comma, a quote or a line break, as CSV does."""
    lines = enumerate(source.lines(), 1)
    for number, line in lines:
        origin = f"{source.name}:{number}"
        if _QUOTED.match(line):
            line = _unquoted(line, lines, origin)
        yield origin, line


def _unquoted(first: str, following: Iterator[tuple[int, str]], origin: str) -> str:
    """Return a quoted line's content, and take as many of the following lines as it spans."""
    parts = [first]
    size = len(first)
    quotes = first.count('"')
    while quotes % 2:
        _, part = next(following, (0, ""))
        if not part:
            break
        parts.append(part)
        quotes += part.count('"')
        size += len(part)
        if size > RECORD_LIMIT:
            raise too_long(origin, "close its quote, or split it")
    return "".join(parts).rstrip()[1:].removesuffix('"').replace('""', '"')
