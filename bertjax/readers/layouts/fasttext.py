"""fastText's lines, in which each word that starts with `__label__` is a label and the rest is the text."""

import re
from collections.abc import Iterator

from bertjax.core.data_config import DataConfig
from bertjax.readers.columns import EMPTY, Columns, Row
from bertjax.readers.decoding import RECORD_LIMIT, too_long
from bertjax.readers.layouts.annotations import UNANNOTATED
from bertjax.readers.sources import Source

_LABEL = re.compile(r"(?<!\S)__label__([^\s,;]+)(?:\s*,)?(?:\s+|$)")
_QUOTED = re.compile(r'"(__label__| )')


def is_fasttext(source: Source) -> bool:
    """doccano starts a text that has no labels with a space, and there may be many."""
    if "__label__" not in source.head:
        return False
    lines = [line.removeprefix('"') for line in source.head.split("\n")[:1000] if line.strip()]
    labelled = sum(bool(_LABEL.search(line)) for line in lines)
    return 2 * labelled > sum(not line.startswith(" ") for line in lines) or bool(_LABEL.match(lines[0]))


def read_fasttext(source: Source, data: DataConfig, labelled: bool) -> Iterator[Row]:
    columns = Columns(("text", "label"), data)
    for origin, line in _lines(source):
        line = line.partition(" __comment__")[0]  # doccano's
        labels = _LABEL.findall(line)
        if not line.strip():
            yield Row(origin, problem=EMPTY)
        else:
            problem = UNANNOTATED if labelled and not labels else ""
            yield Row(origin, columns, (_LABEL.sub("", line).strip(), labels), problem)


def _lines(source: Source) -> Iterator[tuple[str, str]]:
    """doccano writes each as a cell of CSV, so one that has a comma, a quote or a line break is quoted."""
    lines = enumerate(source.lines(), 1)
    for number, line in lines:
        origin = f"{source.name}:{number}"
        if _QUOTED.match(line):
            parts = [line]
            size = len(line)
            quotes = line.count('"')
            while quotes % 2 and (part := next(lines, (0, ""))[1]):
                parts.append(part)
                quotes += part.count('"')
                if (size := size + len(part)) > RECORD_LIMIT:
                    raise too_long(origin, "close its quote, or split it")
            line = "".join(parts).rstrip()[1:].removesuffix('"').replace('""', '"')
        yield origin, line
