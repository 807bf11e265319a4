"""These functions say what a cell means, whether a spreadsheet, a JSON writer or Python made it."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from bertjax.base.errors import BertjaxError
from bertjax.readers.decoding import RECORD_LIMIT, is_unicode

_WHOLE = re.compile(r"(-?\d+)\.0+")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+") for mark in ",."}


class Merged(str):
    """A spreadsheet's cell is `Merged` if one to its left covers it. It looks empty, but is not an empty text."""


def shown(cell: Any) -> str:
    """Return the start of a cell, for a message."""
    return "null" if cell is None else f"{cell!r:.60}"


def is_empty(cell: Any) -> bool:
    """Say whether the cell is null or blank."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def text(cell: Any, column: str) -> str:
    """Return the cell as text. An empty text is valid and "NA" is a word; only a real null or NaN is missing."""
    if isinstance(cell, str) and is_unicode(cell):
        if len(cell) > RECORD_LIMIT:
            raise BertjaxError(f"{column!r} is longer than the limit of {RECORD_LIMIT:,} characters; split it")
        if type(cell) is Merged:
            raise BertjaxError(f"{column!r} is merged with the cell to its left, so it has no value of its own")
        return str(cell)
    if isinstance(cell, Mapping) and cell:
        text_keys = [key for key, value in cell.items() if isinstance(value, str)]
        key = (text_keys or list(cell))[0]
        raise BertjaxError(f"{column!r} is {shown(cell)}, not text; name a column inside it, as in '{column}.{key}'")
    if isinstance(cell, Integral | np.bool_) or (isinstance(cell, Real) and math.isfinite(cell)):
        return str(cell)
    raise BertjaxError(f"{column!r} is {shown(cell)}, not text")


def label(cell: Any) -> str:
    """Return the cell as a label.

    1, 1.0, "1" and "1.0" are one label, as are true and TRUE: the program that wrote the file chose the spelling.
    """
    name = text(cell, "label").strip()
    if not name:
        raise BertjaxError("the label is empty")
    if name in ("True", "TRUE", "False", "FALSE"):
        return name.lower()
    whole = _WHOLE.fullmatch(name)
    return whole[1] if whole else name


def split_at_hashes(cell: str) -> list[str]:
    """Split the labels that doccano joined. A label may itself start or end with a hash, as C# does."""
    if not cell:
        return []
    return re.split(r"(?<=.)#(?=[^#])", cell)


def by_class(cell: Any) -> Mapping[str, Any] | None:
    """Return each class's flag from `{"good": 1, "bad": 0}` or `[{"label": "good", "value": 1}]`, or else None."""
    match nested(cell):
        case {"cats": inner} if not isinstance(inner, Real):
            return by_class(inner)
        case {**flags} if all(isinstance(flag, Real | np.bool_) for flag in flags.values()):
            return {str(name): flag for name, flag in flags.items()}
        case [_, *_] as items if all(isinstance(item, Mapping) and item.keys() >= {"label", "value"} for item in items):
            return {str(item["label"]): item["value"] for item in items}
    return None


def true_classes(flags: Mapping[str, Any]) -> list[str]:
    """Return the classes whose flag is 1."""
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise BertjaxError(f"the class {name!r} has the value {shown(flag)}, not 0 or 1; round it")
    return [name for name, flag in flags.items() if flag]


def whole_number(cell: Any) -> int | None:
    """Return the cell as an integer, or None if it is not one. A spreadsheet may write 16 as 16.0 or 1.6E+01."""
    written = str(cell).strip()
    if not _NUMBER.fullmatch(written):
        return None
    value = float(written)
    return int(value) if value.is_integer() else None


def integer(cell: Any, what: str) -> int:
    """Return the cell as an integer, or raise an error that calls it `what`."""
    value = whole_number(cell)
    if value is None:
        raise BertjaxError(f"{what} is {shown(cell)}, not a whole number")
    return value


def nested(cell: Any) -> Any:
    """Return the list or dict that the cell holds, even as text, or else the cell itself."""
    if isinstance(cell, str):
        written = cell.strip()
        if written[:1] + written[-1:] in ("[]", "{}", "()"):
            return _parse_literal(cell)
        return cell
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, tuple):
        return list(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    return cell


def _parse_literal(cell: str) -> Any:
    """Parse a cell in brackets as JSON, or as Python or NumPy prints it. Return the cell if it is only text."""
    written = cell.strip()
    try:
        return json.loads(written)
    except (ValueError, RecursionError):
        pass
    try:
        if re.fullmatch(r"\[[\s,]*\]", _QUOTED.sub("", written)):  # NumPy leaves the commas out
            return [ast.literal_eval(item) for item in _QUOTED.findall(written)]
        if re.fullmatch(r"\[([\d.\s]|True|False)*+\]", written):
            return [item.rstrip(".") for item in written[1:-1].split()]
        value = ast.literal_eval(re.sub(r"\bnp\.\w+(?=\()", "", written))  # NumPy 2 prints 1 as np.int64(1)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    is_prose = written[0] == "(" and (not isinstance(value, tuple) or written[1] == " ")
    if is_prose:
        return cell
    return nested(value)


def decimal_mark(cells: Iterable[Any]) -> str:
    """Return a column's decimal mark. It is a comma only if some cell can be read in no other way."""
    texts = (cell.strip() for cell in cells if isinstance(cell, str))
    for written in texts:
        if re.fullmatch(r"[+-]?[\d.]*,\d+", written) and not _GROUPED[","].fullmatch(written):
            return ","
    return "."


def number(cell: Any, mark: str = ".") -> float:
    """Return the cell as a finite number. `mark` is the decimal mark of its column."""
    value = math.nan
    if isinstance(cell, str):
        written = _with_decimal_point(cell.strip().replace("\u2212", "-"), mark)
        if _NUMBER.fullmatch(written):
            value = float(written)
    elif type(cell) is int:
        value = float(str(cell))  # which gives infinity for a huge one, where float(cell) would raise
    elif isinstance(cell, Real):
        value = float(cell)
    if not math.isfinite(value):
        raise BertjaxError(f"the score is {shown(cell)}, not a finite number")
    return value


def _with_decimal_point(written: str, mark: str) -> str:
    """Rewrite a number as Python writes it. The mark that is not `mark` is refused where it could group thousands."""
    other_mark = "," if mark == "." else "."
    if _GROUPED[other_mark].fullmatch(written):
        raise BertjaxError(
            f"the score {written!r} may have a decimal mark or a thousands separator; "
            "write the column with decimal points and no separators"
        )
    for separator, point in ((",", "."), (".", ",")):
        whole, has_point, fraction = written.partition(point)
        if has_point and _GROUPED[separator].fullmatch(whole):
            written = f"{whole.replace(separator, '')}.{fraction}"
    return written.replace(",", ".")
