"""`report.html`: one file, which has no script and loads nothing.

It is built as a tree, so that only the serialiser ever writes markup.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

import numpy as np

from bertjax.tasks.reports.tables import Table, cell_text, tables_of

Points = Sequence[tuple[float, float]]

# The edges of a chart's plot, in the units of its view box.
_LEFT = 66
_RIGHT = 340
_TOP = 12
_BOTTOM = 180
_MOST_POINTS = 400
_MOST_DOTS = 30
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
    """Return the page. `log` has the entries of metrics.jsonl."""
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
    points = [(tenth["score"], tenth["accuracy"]) for tenth in bins]
    gaps = [abs(score - accuracy) for score, accuracy in points]
    gap = np.average(gaps, weights=[tenth["count"] for tenth in bins])
    text = f"Below the diagonal, the model is too sure. The expected calibration error is {gap:.3f}."
    chart = line_chart("share right", "score", points, is_calibration=True)
    return [_section("Calibration", element("p", text), chart)]


def _table(table: Table) -> Element:
    kinds = ["number" if isinstance(cell, int | float) else "text" for cell in table.rows[0]]

    def row(tag: str, cells: Sequence[Any]) -> Element:
        return element("tr", *(element(tag, cell_text(x), class_=kind) for x, kind in zip(cells, kinds, strict=True)))

    return _section(table.title, element("table", row("th", table.header), *(row("td", cells) for cells in table.rows)))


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


def line_chart(title: str, x_name: str, points: Points, *, is_calibration: bool = False) -> Element:
    """Return an SVG chart. A calibration plot goes from 0 to 1 both ways, and has the diagonal."""
    runs = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    values = np.array([run.mean(0) for run in runs])
    low = np.zeros(2) if is_calibration else values.min(0)
    high = np.ones(2) if is_calibration else values.max(0)
    margin = np.where(low < high, 0, 0.5)  # a flat line needs some range to lie in
    low = low - margin
    high = high + margin
    placed = (_LEFT, _BOTTOM) + (values - low) / (high - low) * (_RIGHT - _LEFT, _TOP - _BOTTOM)
    parts = [element("text", x_name, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 34, text_anchor="middle")]
    for share in 0, 0.5, 1:
        x = _LEFT + share * (_RIGHT - _LEFT)
        y = _BOTTOM + share * (_TOP - _BOTTOM)
        across, up = low + share * (high - low)
        parts.append(element("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        parts.append(element("text", f"{up:.3g}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
        parts.append(element("text", f"{across:g}", x=x, y=_BOTTOM + 18, text_anchor="middle"))
    if is_calibration:
        parts.append(element("line", x1=_LEFT, y1=_BOTTOM, x2=_RIGHT, y2=_TOP, stroke_dasharray=4))
    parts.append(element("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in placed)))
    if len(placed) <= _MOST_DOTS:
        parts += [element("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=3) for x, y in placed]
    chart = element("svg", *parts, viewBox="0 0 370 222", role="img", aria_label=title)
    return element("figure", element("figcaption", title), chart)


def element(tag: str, *content: Element | str, **attributes: object) -> Element:
    """Make a node of one text, or of nodes. `class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    node = Element(tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()})
    for part in content:
        if isinstance(part, str):
            node.text = part
        else:
            node.append(part)
    return node
