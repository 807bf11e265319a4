"""Recognize the exports of well-known tools, and give their rows the plain columns that the tasks read."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from bertjax.base.errors import BertjaxError, about
from bertjax.core.data_config import DataConfig
from bertjax.readers import cells
from bertjax.readers.columns import NO_POSITIVE, REJECTED, Fields, Row, Wanted, row_of
from bertjax.readers.layouts import annotations, label_studio, spacy
from bertjax.readers.layouts.annotations import Export, LabelReader
from bertjax.readers.layouts.headers import SAMPLE_ROWS
from bertjax.readers.paths import ABSENT, follow


@dataclass(frozen=True)
class ToolLayout:
    """This is how one tool writes its rows."""

    tool: str
    fits: Callable[[Fields], bool]
    """This says whether a file that starts with a given row has the layout."""
    labels: Callable[[Export], LabelReader | None]
    """This returns the reader of a row's labels, or None if the task will find them by itself."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """This maps each plain column to its path in the tool's row."""
    hidden: tuple[str, ...] = ()
    """These keys are dropped, since the tasks would take them for something else."""
    unpacked: Callable[[Fields], Fields] = dict
    """This rearranges a row's fields before anything is read from them."""


def _has(*paths: str) -> Callable[[Fields], bool]:
    return lambda fields: all(follow(fields, path) is not ABSENT for path in paths)


def _positives(export: Export) -> LabelReader | None:
    """Return a reader that leaves out the queries that have no positive, as these data sets' own trainers do."""
    if export.wanted != "positives" or export.chosen:
        return None

    def read(fields: Fields) -> object:
        if cells.nested(fields.get("positives")) == []:
            raise BertjaxError(NO_POSITIVE)
        return fields.get("positives")

    return read


def _only_ids(export: Export) -> None:
    if export.wanted == "positives":
        remedy = "set data.corpus to the file of their texts, and data.queries to this one"
        raise BertjaxError(f"it has only the ids of its passages; {remedy}")


_DPR = {"positives": "positive_ctxs", "hard_negatives": "hard_negative_ctxs", "negatives": "negative_ctxs"}
_TEVATRON = {"query": "query_text", "positives": "positive_passages", "negatives": "negative_passages"}

_LAYOUTS = (
    ToolLayout("DPR", _has("positive_ctxs"), _positives, _DPR),
    ToolLayout("Tevatron", _has("positive_passages"), _positives, _TEVATRON),
    ToolLayout("Tevatron 2", _has("positive_document_ids"), _only_ids),
    ToolLayout("Label Studio", label_studio.is_task, label_studio.task_labels, unpacked=label_studio.task_fields),
    ToolLayout("Label Studio's JSON-MIN and CSV", _has("annotation_id", "annotator"), label_studio.flat_labels),
    ToolLayout("Prodigy", annotations.is_prodigy_task, annotations.prodigy_labels, hidden=("tokens",)),
    ToolLayout("doccano", _has("id", "Comments"), annotations.doccano_labels),
    ToolLayout(
        "doccano with its text in data", annotations.has_text_in_data, annotations.doccano_labels, {"text": "data"}
    ),
    ToolLayout("doccano with approvers", _has("text", "annotation_approver"), annotations.doccano_labels),
    ToolLayout("spaCy", spacy.is_doc, spacy.doc_labels, unpacked=spacy.doc_fields),
)


def plain_rows(name: str, rows: Iterator[Row], data: DataConfig, wanted: Wanted, labelled: bool) -> Iterator[Row]:
    """Give a known tool's rows plain columns, with their labels under the name `wanted`. Leave others as they are.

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
    layout = next((layout for layout in _LAYOUTS if layout.fits(fields)), None)
    if layout is None:
        yield from map(_unless_rejected, rows) if labelled else rows
        return

    sample = []
    if layout.labels is not _positives:  # passages need no look ahead, and a thousand rows of them are large
        sample = list(itertools.islice(rows, SAMPLE_ROWS))
    export = Export(name, wanted, data.label, [_as_json(row) for row in sample if not row.problem], labelled)
    read_labels = _label_reader(layout, export)
    for row in itertools.chain(sample, rows):
        yield row if row.problem else _plain_row(row, layout, export, read_labels)


def _unless_rejected(row: Row) -> Row:
    """Leave out a task that Prodigy rejected or ignored, in a file whose first row came from elsewhere."""
    if row.problem or "answer" not in row.columns.names:
        return row
    fields = row.fields
    if annotations.is_prodigy_task(fields) and fields["answer"] in ("reject", "ignore"):
        return row._replace(problem=REJECTED)
    return row


def _as_json(row: Row) -> Fields:
    """Return the row as JSON would have it. pandas has arrays for lists, and NaN for a key that a row lacks."""
    fields = {}
    for key, cell in row.fields.items():
        if isinstance(cell, np.ndarray):
            cell = cell.tolist()
        if isinstance(cell, float) and math.isnan(cell):
            cell = None
        fields[key] = cell
    return fields


def _label_reader(layout: ToolLayout, export: Export) -> LabelReader | None:
    """Return the layout's reader of labels. Labels that cannot be read are an error only if they are asked for."""
    if export.wanted == "id":
        return None
    try:
        with about(export.name):
            return layout.labels(export)
    except BertjaxError:
        if export.labelled:
            raise
        return lambda fields: fields.get(export.column)


def _plain_row(row: Row, layout: ToolLayout, export: Export, read_labels: LabelReader | None) -> Row:
    fields = {key: cell for key, cell in layout.unpacked(_as_json(row)).items() if key not in layout.hidden}
    for column, path in layout.columns.items():
        if column not in fields:
            cell = follow(fields, path)
            if cell is not ABSENT:
                fields[column] = cell
    if read_labels is not None:
        try:
            labels = read_labels(fields)
        except BertjaxError as error:
            if export.labelled:
                return row._replace(problem=str(error))
            labels = fields.get(export.column)
        if export.wanted == "entities" and export.labelled:
            fields.pop("spans", None)  # which the task would prefer
        fields[export.column] = labels
    return row_of(row.origin, fields, row.columns.data)
