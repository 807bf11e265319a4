"""Line charts in SVG."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from bertjax.tasks.reports.markup import element

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 340, 12, 180
_MOST_POINTS, _MOST_DOTS = 400, 30


def line_chart(title: str, x_name: str, points: Points, *, is_calibration: bool = False) -> Element:
    """A calibration plot goes from 0 to 1 both ways, and has the diagonal."""
    runs = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    values = np.array([run.mean(0) for run in runs])
    low, high = (np.zeros(2), np.ones(2)) if is_calibration else (values.min(0), values.max(0))
    low, high = np.where(low < high, low, low - 0.5), np.where(low < high, high, high + 0.5)
    placed = (_LEFT, _BOTTOM) + (values - low) / (high - low) * (_RIGHT - _LEFT, _TOP - _BOTTOM)
    parts = [element("text", x_name, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 34, text_anchor="middle")]
    for share in 0, 0.5, 1:
        x, y = _LEFT + share * (_RIGHT - _LEFT), _BOTTOM + share * (_TOP - _BOTTOM)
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
