"""Find the labels in Label Studio's exports. Each control of a project, such as a set of choices, has a name."""

from collections.abc import Iterable, Mapping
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
    """Say whether the row is a task of the full JSON export."""
    return isinstance(fields.get("data"), Mapping)


def task_fields(task: Fields) -> Fields:
    """Return the task's data as columns, with a column for each control that labels the whole text."""
    data = task["data"] if is_task(task) else {}
    fields = {**task, **data, "annotations": _annotations(task)}
    with suppress(BertjaxError):  # the labels' reader will say what is wrong
        fields |= {name: _classes(values) for name, values in _controls(task, of_regions=False).items()}
    return fields


def task_labels(export: Export) -> LabelReader | None:
    """Return a reader for the full JSON, in which a task has its `data` and any number of `annotations`."""
    of_regions = export.wanted == "entities"
    names = _names(export, of_regions)
    is_exported = any(task.keys() & {"annotations", "completions", "predictions"} for task in export.sample)
    if export.wanted == "positives" or not is_exported or (export.chosen and export.chosen not in names):
        return None
    other_names = _names(export, not of_regions)
    if other_names and not names:
        if of_regions:
            raise MissingColumn(f"the annotations of {some(other_names)} are of whole texts; set task=classify")
        raise MissingColumn(f"the annotations of {some(other_names)} mark parts of texts; set task=tag")
    if not export.chosen and not of_regions:
        _check_one_control(names)
    if export.labelled and any(len(_done(task)) > 1 for task in export.sample):
        notice_once(f"{export.name}: of a task's annotations, the ground truth or else the last is read")

    def read(task: Fields) -> list[Any]:
        controls = _controls(task, of_regions)
        if not export.chosen and not of_regions:
            if not names:  # none of the first tasks is annotated
                names.extend(sorted(controls)[:1])
            _check_one_control(sorted({*names, *controls}))
        values = []
        for name, control_values in controls.items():
            if export.chosen in (None, name):
                values += control_values
        return values if of_regions else _classes(values)

    return read


def _check_one_control(names: list[str]) -> None:
    if len(names) > 1:
        raise BertjaxError(f"the tasks have the labels {some(names)}; set data.label to one of those")


def flat_labels(export: Export) -> LabelReader | None:
    """Return a reader for JSON-MIN and CSV, in which an annotation is a row and an empty control has no key."""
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
        if export.chosen:
            return _regions_in([stated]) or stated
        regions = _regions_in(map(cells.nested, fields.values()))
        if not regions and isinstance(stated, list):
            return stated
        return regions

    return read


def _regions_in(controls: Iterable[Any]) -> list[Any]:
    regions = []
    for values in controls:
        if isinstance(values, list):
            regions += [value for value in values if _is_region(value)]
    return regions


def _annotations(task: Fields) -> Any:
    return task.get("annotations", task.get("completions")) or []


def _done(task: Fields) -> list[Any]:
    """Return the task's annotations that were neither cancelled nor skipped."""
    listed = _annotations(task)
    if not isinstance(listed, list):
        return []
    annotations = [item for item in listed if isinstance(item, Mapping)]
    return [item for item in annotations if not (item.get("was_cancelled") or item.get("skipped"))]


def _controls(task: Fields, of_regions: bool) -> dict[str, list[Any]]:
    """Return the values of each control of regions, or of the whole text, in the ground truth or last annotation."""
    done = _done(task)
    if not done:
        raise BertjaxError(UNANNOTATED)
    ground_truths = [annotation for annotation in done if annotation.get("ground_truth")]
    annotation = ground_truths[0] if ground_truths else done[-1]
    results = annotation.get("result")
    if not isinstance(results, list) or not all(isinstance(result, Mapping) for result in results):
        raise BertjaxError("it is laid out as an export of Label Studio, but only in part")
    is_wanted = _is_region if of_regions else _is_of_whole_text
    controls: dict[str, list[Any]] = {}
    for result in results:
        value = result.get("value")
        if is_wanted(value):
            controls.setdefault(str(result.get("from_name", "label")), []).append(value)
    return controls


def _names(export: Export, of_regions: bool) -> list[str]:
    """Return the names of the controls that the first tasks use."""
    names: set[str] = set()
    for task in export.sample:
        with suppress(BertjaxError):  # a bad row is reported when it is read
            names.update(_controls(task, of_regions))
    return sorted(names)


def _is_region(value: Any) -> bool:
    return isinstance(value, Mapping) and "labels" in value


def _is_of_whole_text(value: Any) -> bool:
    """Say whether the value labels the whole text. A choice may also be about a region, and then has a start."""
    return isinstance(value, Mapping) and "start" not in value and not _OF_WHOLE_TEXTS.isdisjoint(value)


def _classes(values: list[Any]) -> list[Any]:
    """Return the values' classes. A taxonomy's class is its whole path, as leaves of two branches may share a name."""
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
