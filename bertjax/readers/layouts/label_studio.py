"""The labels in Label Studio's exports. Each control of a project, such as a set of choices, has a name of its own."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.readers import cells
from bertjax.readers.columns import LABEL_SETS, LABELS, SCORES, TAGS, Fields, MissingColumn
from bertjax.readers.layouts.annotations import UNANNOTATED, Export, LabelReader

_OF_WHOLE_TEXTS = {"choices", "taxonomy", "rating", "number"}
_USUAL = {"label": LABELS, "score": SCORES, "labels": LABEL_SETS, "entities": TAGS[::-1]}


def is_task(fields: Fields) -> bool:
    return isinstance(fields.get("data"), Mapping)


def task_fields(task: Fields) -> Fields:
    """The task's data as columns, and a column for each control of a whole text."""
    data = task["data"] if is_task(task) else {}
    fields = {**task, **data, "annotations": _annotations(task)}
    with suppress(BertjaxError):  # the labels' reader will say what is wrong
        fields |= {name: _classes(values) for name, values in _controls(task, of_regions=False).items()}
    return fields


def task_labels(export: Export) -> LabelReader | None:
    """For the full JSON, in which a task has its `data` and any number of `annotations`."""
    of_regions = export.wanted == "entities"
    names = _names(export, of_regions)
    is_exported = any(task.keys() & {"annotations", "completions", "predictions"} for task in export.sample)
    if export.wanted == "positives" or not is_exported or (export.chosen and export.chosen not in names):
        return None
    if not names and (others := _names(export, not of_regions)):
        task = "classify" if of_regions else "tag"
        kind = "are of whole texts" if of_regions else "mark parts of texts"
        raise MissingColumn(f"the annotations of {some(others)} {kind}; set task={task}")
    if len(names) > 1 and not (export.chosen or of_regions):
        raise BertjaxError(f"the tasks have the labels {some(names)}; set data.label to one of those")
    if export.labelled and any(len(_done(task)) > 1 for task in export.sample):
        notice_once(f"{export.name}: of a task's annotations, the ground truth or else the last is read")

    def read(task: Fields) -> list[Any]:
        controls = _controls(task, of_regions)
        values = [value for name, own in controls.items() if export.chosen in (None, name) for value in own]
        return values if of_regions else _classes(values)

    return read


def flat_labels(export: Export) -> LabelReader | None:
    """For JSON-MIN and CSV, in which an annotation is a row. One that leaves a control empty has no key for it."""
    key = export.first_of(*_USUAL.get(export.wanted, ()))
    if key is None and (export.chosen or export.wanted != "entities"):
        return None

    def read(fields: Fields) -> list[Any]:
        if cells.is_empty(fields.get("annotation_id")):
            raise BertjaxError(UNANNOTATED)
        cell = fields.get(key or "")
        stated = [] if cells.is_empty(cell) else cells.nested(cell)
        if export.wanted != "entities":
            return _classes(stated if isinstance(stated, list) else [stated])
        lists = [stated] if export.chosen else map(cells.nested, fields.values())
        regions = [value for values in lists if isinstance(values, list) for value in values if _is_region(value)]
        return regions or (stated if isinstance(stated, list) or export.chosen else [])

    return read


def _annotations(task: Fields) -> Any:
    return task.get("annotations", task.get("completions")) or []


def _done(task: Fields) -> list[Any]:
    listed = _annotations(task)
    given = [one for one in listed if isinstance(one, Mapping)] if isinstance(listed, list) else []
    return [one for one in given if not (one.get("was_cancelled") or one.get("skipped"))]


def _controls(task: Fields, of_regions: bool) -> dict[str, list[Any]]:
    """Each control's values, in the annotation that counts. A choice may also be about a region, and is then none."""
    if not (done := _done(task)):
        raise BertjaxError(UNANNOTATED)
    results = next((one for one in done if one.get("ground_truth")), done[-1]).get("result")
    if not isinstance(results, list) or not all(isinstance(result, Mapping) for result in results):
        raise BertjaxError("it is laid out as an export of Label Studio, but only in part")
    controls: dict[str, list[Any]] = {}
    for result in results:
        value = result.get("value")
        if _is_region(value) if of_regions else _is_of_whole_text(value):
            controls.setdefault(str(result.get("from_name", "label")), []).append(value)
    return controls


def _names(export: Export, of_regions: bool) -> list[str]:
    names: set[str] = set()
    for task in export.sample:
        with suppress(BertjaxError):  # the row's own turn will come
            names.update(_controls(task, of_regions))
    return sorted(names)


def _is_region(value: Any) -> bool:
    return isinstance(value, Mapping) and "labels" in value


def _is_of_whole_text(value: Any) -> bool:
    return isinstance(value, Mapping) and "start" not in value and not _OF_WHOLE_TEXTS.isdisjoint(value)


def _classes(values: list[Any]) -> list[Any]:
    """A taxonomy's class is its whole path, as leaves of two branches may share a name."""
    classes: list[Any] = []
    for value in values:
        match value:
            case {"choices": [*choices]}:
                classes += choices
            case {"taxonomy": [*paths]}:
                classes += ["/".join(map(str, path)) if isinstance(path, list) else path for path in paths]
            case {"rating": number} | {"number": number}:
                classes.append(number)
            case _:
                classes.append(value)
    return classes
