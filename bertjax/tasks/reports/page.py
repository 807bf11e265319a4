"""`report.html`: one file, which has no script and loads nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from bertjax.tasks.reports.charts import line_chart
from bertjax.tasks.reports.markup import element
from bertjax.tasks.reports.tables import Table, cell_text, tables_of

_MOST_IN_MATRIX = 100
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
td { unicode-bidi: plaintext }
.number { text-align: right }
.matrix :is(th, td) { padding: .1rem .3rem; font-size: 12px; font-weight: normal; border: 1px solid #8882 }
.matrix thead th { writing-mode: sideways-lr; vertical-align: middle }
figure { display: inline-block; width: 23rem; max-width: 100%; margin: 0 .5rem 1rem 0 }
text { font-size: 11px; fill: currentColor }
line { stroke: #8887 }
polyline { fill: none; stroke: #2f7ed8; stroke-width: 1.5 }
circle { fill: #2f7ed8 }
"""


def render(
    title: str, log: Sequence[Mapping[str, Any]], metrics: Mapping[str, float], report: Mapping[str, Any] | None
) -> bytes:
    """`log` has the entries of metrics.jsonl."""
    parts = [element("h1", title)]
    if metrics:
        parts.append(_table(Table("Evaluation", list(metrics), [list(metrics.values())])))
    else:
        parts.append(element("p", "Nothing was evaluated. Set data.eval or data.eval_share."))
    parts.append(_section("Curves", *_curves(log)))
    if report:
        parts += [*_calibration(report["calibration"]), *map(_table, tables_of(report)), _matrix(report)]
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", _STYLE),
    )
    page = tostring(element("html", head, element("body", *parts), lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n".encode(errors="replace")


def _section(title: str, *content: Element) -> Element:
    return element("section", element("h2", title), *content)


def _curves(log: Sequence[Mapping[str, Any]]) -> Iterator[Element]:
    curves = dict[str, list[tuple[float, float]]]()
    for entry in log:
        values = {"training loss": entry.get("loss"), "learning rate": entry.get("learning_rate")}
        values |= {f"evaluation {name}": x for name, x in entry.get("eval", {}).items() if name != "examples"}
        for name, value in values.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((entry["step"], value))
    return (line_chart(name, "step", points) for name, points in curves.items() if len(points) > 1)


def _calibration(bins: Sequence[Mapping[str, float]]) -> list[Element]:
    if not bins:
        return []
    points = [(one["score"], one["accuracy"]) for one in bins]
    gap = sum(one["count"] * abs(one["score"] - one["accuracy"]) for one in bins) / sum(one["count"] for one in bins)
    text = f"Below the diagonal, the model is too sure. The expected calibration error is {gap:.3f}."
    chart = line_chart("share right", "score", points, is_calibration=True)
    return [_section("Calibration", element("p", text), chart)]


def _table(table: Table) -> Element:
    kinds = ["number" if isinstance(cell, int | float) else "text" for cell in table.rows[0]]

    def row(tag: str, cells: Sequence[Any]) -> Element:
        return element("tr", *(element(tag, cell_text(x), class_=kind) for x, kind in zip(cells, kinds, strict=True)))

    return _section(table.title, element("table", row("th", table.header), *(row("td", own) for own in table.rows)))


def _matrix(report: Mapping[str, Any]) -> Element:
    confusion = report["confusion"]
    names = list(dict.fromkeys([*report["labels"], *confusion, *(name for row in confusion.values() for name in row)]))
    if len(names) > _MOST_IN_MATRIX:
        return _section("Confusion matrix", element("p", "It is too large to show; see bertjax eval --report --json."))
    rows = []
    for actual, counts in confusion.items():
        cells = (_cell(counts.get(name, 0), sum(counts.values()), name == actual) for name in names)
        rows.append(element("tr", element("th", actual), *cells))
    head = element("thead", element("tr", element("td"), *(element("th", name) for name in names)))
    table = element("table", head, element("tbody", *rows), class_="matrix")
    return _section("Confusion matrix", element("p", "A row is the data's label, and a column the model's."), table)


def _cell(count: int, total: int, is_right: bool) -> Element:
    if not count:
        return element("td")
    colour = f"rgb({'47 126 216' if is_right else '230 100 30'} / {0.12 + 0.5 * count / total:.2f})"
    return element("td", str(count), class_="number", style=f"background: {colour}")
