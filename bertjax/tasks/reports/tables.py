"""A report as tables, which a terminal and a page show alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import printable

_CONFUSIONS = 20


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


def tables_of(report: Mapping[str, Any]) -> list[Table]:
    """Return those of the report's tables that have rows."""
    scores = [(label, *of_label.values()) for label, of_label in report["labels"].items()]
    pairs = []
    for actual, row in report["confusion"].items():
        pairs += [(actual, predicted, count) for predicted, count in row.items() if predicted != actual]
    commonest = sorted(pairs, key=lambda pair: -pair[2])[:_CONFUSIONS]
    shown = "label", "predicted", "score", "text"
    tables = [
        Table("Scores by label", ("label", "precision", "recall", "f1", "support"), scores),
        Table("Commonest confusions", ("label", "predicted", "count"), commonest),
        Table("Most confident mistakes", shown, [[mistake[key] for key in shown] for mistake in report["mistakes"]]),
    ]
    return [table for table in tables if table.rows]


def as_text(table: Table) -> str:
    lines = [[printable(cell_text(cell)) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join([table.title, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])


def cell_text(cell: Any) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else " ".join(str(cell).split())
