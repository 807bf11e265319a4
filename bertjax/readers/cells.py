"""What one cell means, whether a spreadsheet, a JSON writer or Python made it."""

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
    """A spreadsheet's cell that is covered by one to its left. It looks empty, but is no empty text."""


def shown(cell: Any) -> str:
    return "null" if cell is None else f"{cell!r:.60}"


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def text(cell: Any, column: str) -> str:
    """Empty text is valid and "NA" is a word. Only a real null or NaN is missing."""
    if isinstance(cell, str) and is_unicode(cell):
        if len(cell) > RECORD_LIMIT:
            raise BertjaxError(f"{column!r} is longer than the limit of {RECORD_LIMIT:,} characters; split it")
        if type(cell) is Merged:
            raise BertjaxError(f"{column!r} is merged with the cell to its left, so it has no value of its own")
    elif isinstance(cell, Mapping) and cell:
        inner = next((key for key, value in cell.items() if isinstance(value, str)), next(iter(cell)))
        raise BertjaxError(f"{column!r} is {shown(cell)}, not text; name a column inside it, as in '{column}.{inner}'")
    elif not isinstance(cell, Integral | np.bool_) and not (isinstance(cell, Real) and math.isfinite(cell)):
        raise BertjaxError(f"{column!r} is {shown(cell)}, not text")
    return str(cell)


def label(cell: Any) -> str:
    """1, 1.0, "1" and "1.0" are one label, as are true and TRUE: the file's writer picks among them, not the user."""
    name = text(cell, "label").strip()
    if not name:
        raise BertjaxError("the label is empty")
    if name in ("True", "TRUE", "False", "FALSE"):
        return name.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def at_hashes(cell: str) -> list[str]:
    """The labels that doccano joined. One may start or end with a hash of its own, as C# does."""
    return re.split(r"(?<=.)#(?=[^#])", cell) if cell else []


def by_class(cell: Any) -> Mapping[str, Any] | None:
    """Each class's flag, from `{"good": 1, "bad": 0}` or `[{"label": "good", "value": 1}, ...]`; else None."""
    match nested(cell):
        case {"cats": inner} if not isinstance(inner, Real):
            return by_class(inner)
        case {**flags} if all(isinstance(flag, Real | np.bool_) for flag in flags.values()):
            return {str(name): flag for name, flag in flags.items()}
        case [_, *_] as items if all(isinstance(item, Mapping) and item.keys() >= {"label", "value"} for item in items):
            return {str(item["label"]): item["value"] for item in items}
    return None


def true_classes(flags: Mapping[str, Any]) -> list[str]:
    for name, flag in flags.items():
        if flag not in (0, 1):
            raise BertjaxError(f"the class {name!r} has the value {shown(flag)}, not 0 or 1; round it")
    return [name for name, flag in flags.items() if flag]


def whole_number(cell: Any) -> int | None:
    """Also as a spreadsheet may write it: 16.0, or 1.6E+01."""
    written = str(cell).strip()
    return int(value) if _NUMBER.fullmatch(written) and (value := float(written)).is_integer() else None


def offset(cell: Any, what: str) -> int:
    if (value := whole_number(cell)) is None:
        raise BertjaxError(f"{what} is {shown(cell)}, not a whole number")
    return value


def nested(cell: Any) -> Any:
    """A list or dict, also one that was written into a cell as JSON or as Python or NumPy prints it; else the cell."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, tuple | set | frozenset):
        return list(cell) if isinstance(cell, tuple) else sorted(cell, key=str)
    if not isinstance(cell, str) or (written := cell.strip())[:1] + written[-1:] not in ("[]", "{}", "()"):
        return cell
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
    return cell if is_prose else nested(value)


def decimal_mark(cells: Iterable[Any]) -> str:
    """A comma, if some cell of a column can be read in no other way."""
    written = (cell.strip() for cell in cells if isinstance(cell, str))
    has_commas = any(re.fullmatch(r"[+-]?[\d.]*,\d+", cell) and not _GROUPED[","].fullmatch(cell) for cell in written)
    return "," if has_commas else "."


def number(cell: Any, mark: str = ".") -> float:
    """`mark` is the decimal mark of the cell's column. The other mark is refused where it could group thousands."""
    written = cell.strip().replace("\u2212", "-") if isinstance(cell, str) else cell
    if isinstance(written, str):
        if _GROUPED["," if mark == "." else "."].fullmatch(written):
            raise BertjaxError(
                f"the score {written!r} may have a decimal mark or a thousands separator; "
                "write the column with decimal points and no separators"
            )
        for separator, point in ",.", ".,":
            whole, found, fraction = written.partition(point)
            if found and _GROUPED[separator].fullmatch(whole):
                written = f"{whole.replace(separator, '')}.{fraction}"
        written = written.replace(",", ".")
    is_number = _NUMBER.fullmatch(written) if isinstance(written, str) else isinstance(written, Real)
    if not is_number or not math.isfinite(value := float(str(written) if type(written) is int else written)):
        raise BertjaxError(f"the score is {shown(cell)}, not a finite number")
    return value
