"""The layouts in which well-known tools write their rows, and the plain columns that those stand for."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from bertjax.base.errors import BertjaxError, about
from bertjax.core.data_config import DataConfig
from bertjax.readers import cells
from bertjax.readers.columns import NO_POSITIVE, Fields, Row, Wanted, row_of
from bertjax.readers.layouts import annotations, label_studio, spacy
from bertjax.readers.layouts.annotations import Export, LabelReader
from bertjax.readers.layouts.headers import SAMPLE_ROWS
from bertjax.readers.paths import ABSENT, follow


@dataclass(frozen=True)
class Known:
    tool: str
    fits: Callable[[Fields], bool]
    """Whether a file that starts with this row has the layout"""
    labels: Callable[[Export], LabelReader | None]
    """Gives what reads a row's labels, or None if the task will find them by itself"""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The path of each plain column"""
    hidden: tuple[str, ...] = ()
    """Keys that the tasks would take for something else"""
    unpacked: Callable[[Fields], Fields] = dict


def _has(*paths: str) -> Callable[[Fields], bool]:
    return lambda fields: all(follow(fields, path) is not ABSENT for path in paths)


def _positives(export: Export) -> LabelReader | None:
    """These data sets keep the queries for which no passage was found, and their own trainers pass over them."""

    def read(fields: Fields) -> object:
        if cells.nested(fields.get("positives")) == []:
            raise BertjaxError(NO_POSITIVE)
        return fields.get("positives")

    return read if export.wanted == "positives" and not export.chosen else None


def _only_ids(export: Export) -> None:
    if export.wanted == "positives":
        remedy = "set data.corpus to the file of their texts, and data.queries to this one"
        raise BertjaxError(f"it has only the ids of its passages; {remedy}")


_DPR = {"positives": "positive_ctxs", "hard_negatives": "hard_negative_ctxs", "negatives": "negative_ctxs"}
_TEVATRON = {"query": "query_text", "positives": "positive_passages", "negatives": "negative_passages"}

KNOWN = (
    Known("DPR", _has("positive_ctxs"), _positives, _DPR),
    Known("Tevatron", _has("positive_passages"), _positives, _TEVATRON),
    Known("Tevatron 2", _has("positive_document_ids"), _only_ids),
    Known("Label Studio", label_studio.is_task, label_studio.task_labels, unpacked=label_studio.task_fields),
    Known("Label Studio's JSON-MIN and CSV", _has("annotation_id", "annotator"), label_studio.flat_labels),
    Known("Prodigy", annotations.is_prodigy_task, annotations.prodigy_labels, hidden=("tokens",)),
    Known("doccano", _has("id", "Comments"), annotations.doccano_labels),
    Known("doccano with its text in data", annotations.has_text_in_data, annotations.doccano_labels, {"text": "data"}),
    Known("doccano with approvers", _has("text", "annotation_approver"), annotations.doccano_labels),
    Known("spaCy", spacy.is_doc, spacy.doc_labels, unpacked=spacy.doc_fields),
)


def plain_rows(name: str, rows: Iterator[Row], data: DataConfig, wanted: Wanted, labelled: bool) -> Iterator[Row]:
    """The rows of a known layout get plain columns, and their labels under the name `wanted`. Others stay as they are.

    A row whose labels are not known is a bad one only if `labelled`.
    """
    for first in rows:
        if not first.problem:
            break
        yield first
    else:
        return
    rows = itertools.chain([first], rows)
    fields = _as_json(first)
    known = next((one for one in KNOWN if one.fits(fields)), None)
    if known is None:
        yield from rows
        return
    # Passages need no look ahead, and a thousand rows of them are large.
    sample = [] if known.labels is _positives else list(itertools.islice(rows, SAMPLE_ROWS))
    export = Export(name, wanted, data.label, [_as_json(row) for row in sample if not row.problem], labelled)
    read = None if wanted == "id" else _label_reader(known, export)
    for row in itertools.chain(sample, rows):
        yield row if row.problem else _plain_row(row, known, export, read)


def _as_json(row: Row) -> Fields:
    """pandas has arrays for lists, and NaN for a key that a row lacks."""
    fields = {key: cell.tolist() if isinstance(cell, np.ndarray) else cell for key, cell in row.fields.items()}
    return {key: None if isinstance(cell, float) and math.isnan(cell) else cell for key, cell in fields.items()}


def _label_reader(known: Known, export: Export) -> LabelReader | None:
    """Where labels are not asked for, it is enough to know that the file has some."""
    try:
        with about(export.name):
            return known.labels(export)
    except BertjaxError:
        if export.labelled:
            raise
        return lambda fields: fields.get(export.column)


def _plain_row(row: Row, known: Known, export: Export, read: LabelReader | None) -> Row:
    fields = {key: cell for key, cell in known.unpacked(_as_json(row)).items() if key not in known.hidden}
    for column, path in known.columns.items():
        if column not in fields and (cell := follow(fields, path)) is not ABSENT:
            fields[column] = cell
    if read is not None:
        try:
            labels = read(fields)
        except BertjaxError as error:
            if export.labelled:
                return row._replace(problem=str(error))
            labels = fields.get(export.column)
        if export.wanted == "entities" and export.labelled:
            fields.pop("spans", None)  # which the task would prefer
        fields[export.column] = labels
    return row_of(row.origin, fields, row.columns.data)
