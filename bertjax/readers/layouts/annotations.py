"""Find the labels in annotation tools' exports. This has what they share, and Prodigy's and doccano's rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice_once
from bertjax.readers import cells
from bertjax.readers.columns import REJECTED, Fields, Wanted, canonical
from bertjax.readers.paths import follow

LabelReader = Callable[[Fields], Any]
"""A label reader returns a row's labels. It raises if they are not known, which makes the row a bad one."""

UNANNOTATED = "the task has no annotation, so its labels are not known"

_PRODIGY_KEYS = {"spans", "accept", "label", "tokens"}


class Export(NamedTuple):
    """An export is a tool's file, together with what the task wants of it."""

    name: str
    wanted: Wanted
    chosen: str | None
    """This is the column that `data.label` names."""
    sample: Sequence[Fields]
    """These are the file's first rows."""
    labelled: bool

    @property
    def column(self) -> str:
        """The task will look for the labels under this name."""
        return self.chosen or self.wanted

    def first_of(self, *names: str) -> str | None:
        """Return the key that `data.label` names, or else the first of `names`, if any of the first rows has it."""
        keys = {canonical(key): key for fields in self.sample for key in fields}
        candidates = [self.chosen] if self.chosen else names
        for name in map(canonical, candidates):
            if name in keys:
                return keys[name]
        return None


def is_prodigy_task(fields: Fields) -> bool:
    """Say whether the row is Prodigy's. Tasks that were written for its `db-in` have an answer but no hashes."""
    is_answered = str(fields.get("answer")) in ("accept", "reject", "ignore")
    return "text" in fields and ("_task_hash" in fields or (is_answered and not _PRODIGY_KEYS.isdisjoint(fields)))


def prodigy_labels(export: Export) -> LabelReader | None:
    """Return a reader of Prodigy's `spans`, `accept` or `label`."""
    if export.wanted == "entities":
        key = export.first_of("spans")
        if key is None and not export.chosen:
            key = "spans"
    else:
        key = export.first_of("accept", "label")
    if key is None or export.wanted == "positives":
        return None
    if key == "label" and export.wanted != "entities":
        return _yes_or_no(export)

    def read(task: Fields) -> Any:
        _check_answer(task, key, may_be_rejected=key == "answer")
        if key == "spans" and _is_partial(task):
            raise BertjaxError("the task says yes or no to single spans, so the text's other entities are not known")
        if task.get(key) is None:  # Prodigy leaves out a list that is empty
            return []
        return task[key]

    return read


def _yes_or_no(export: Export) -> LabelReader:
    """Return a reader of tasks that each ask about one label. A no is a label only if all ask about the same one."""
    asked = sorted({str(task["label"]) for task in export.sample if "label" in task})
    has_no = any(task.get("answer") == "reject" for task in export.sample)
    if export.wanted == "labels" and len(asked) > 1:
        cause = f"each task answers for only one of {some(asked)}, so a text's other labels are not known"
        raise BertjaxError(f"{cause}; if a text has just one, set task=classify")
    if export.wanted == "label" and len(asked) == 1 and has_no:
        raise BertjaxError(f"each task says yes or no to {asked[0]!r}; to learn those answers, set data.label=answer")

    def read(task: Fields) -> Any:
        _check_answer(task, "label", may_be_rejected=export.wanted == "labels")
        if export.wanted != "labels":
            return task.get("label")
        if str(task.get("label")) != asked[0]:
            raise BertjaxError(f"the task does not ask about {asked[0]!r}, as those before it do")
        return [] if task.get("answer") == "reject" else [task["label"]]

    return read


def _check_answer(task: Fields, key: str, may_be_rejected: bool) -> None:
    """Refuse a task that was ignored, rejected or never answered."""
    answer = task.get("answer")
    if answer == "ignore" or (answer == "reject" and not may_be_rejected):
        raise BertjaxError(REJECTED)
    if answer is None and not task.get(key):
        raise BertjaxError(UNANNOTATED)


def _is_partial(task: Fields) -> bool:
    """Say whether the task judges single spans, and so does not list all of its text's entities."""
    answers = follow(task, "spans.answer")
    has_doubts = isinstance(answers, list) and any(answer != "accept" for answer in answers)
    return has_doubts or task.get("_view_id") == "ner" or task.get("_is_binary") is True


def has_text_in_data(fields: Fields) -> bool:
    """Say whether the row is from a version of doccano that calls the text `data`."""
    return isinstance(fields.get("data"), str) and {"id", "label"} <= fields.keys()


def doccano_labels(export: Export) -> LabelReader | None:
    """Return a reader of doccano's labels, whose key depends on its version and on the kind of project."""
    preferred = "entities" if export.wanted == "entities" else "cats"
    key = export.first_of(preferred, "label", "labels", "annotations")
    if key is None or export.wanted == "positives" or (export.wanted == "label" and export.chosen == "label"):
        return None
    stated = [fields.get(key) for fields in export.sample]
    has_hashes = any(map(_is_joined_by_hashes, stated))
    if export.labelled and export.wanted in ("labels", "entities") and any(cell in ("", []) for cell in stated):
        notice_once(
            f"{export.name}: a text with no labels is taken to have none; "
            "doccano writes one that nobody has annotated alike, so export only the approved texts"
        )

    def read(fields: Fields) -> Any:
        if export.wanted == "entities":
            return fields.get(key)
        if key == "annotations":
            labels = follow(fields, "annotations.label")
            if isinstance(labels, list):
                return labels
        cell = fields.get(key)
        if (has_hashes and isinstance(cell, str)) or _is_joined_by_hashes(cell):
            return cells.split_at_hashes(str(cell))
        return cell

    return read


def _is_joined_by_hashes(cell: Any) -> bool:
    """Say whether the cell is several labels with hashes between them, and not a list such as `["C#", "F#"]`."""
    return isinstance(cell, str) and len(cells.split_at_hashes(cell)) > 1 and isinstance(cells.nested(cell), str)
