"""The JSON of Label Studio and spaCy, as plain records with a `text` and `entities`, or `words` and `tags`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice_once
from bertjax.readers.columns import TAGS, Row

_Item = tuple[str, Any]


def plain_records(items: Iterable[_Item], labelled: bool) -> Iterator[_Item]:
    """Each after its origin. What is of neither tool stays as it is."""
    for origin, item in _paired(items):
        try:
            records = _records_in(item, origin, labelled)
        except BertjaxError as error:
            records = [Row(origin, problem=str(error))]
        except (AttributeError, LookupError, TypeError):
            records = [Row(origin, problem="it is laid out as an export of Label Studio or spaCy, but only in part")]
        yield from ((origin, record) for record in records)


def _paired(items: Iterable[_Item]) -> Iterator[_Item]:
    """A line of `["text", {"entities": ...}]` comes from the JSON reader as two items."""
    waiting: list[_Item] = []
    for origin, item in items:
        if waiting and isinstance(item, Mapping) and item.keys() == {"entities"}:
            first, text = waiting.pop()
            yield first, [text, item]
            continue
        yield from waiting
        waiting = [(origin, item)] if isinstance(item, str) else []
        if not waiting:
            yield origin, item
    yield from waiting


def _records_in(item: Any, origin: str, labelled: bool) -> list[Any]:
    match item:
        case [str(text), {"entities": entities}]:  # spaCy's training examples
            return [{"text": text, "entities": entities}]
        case {"classes": _, "annotations": list(examples)}:  # a list of them
            return [record for one in examples if one for record in _records_in(one, origin, labelled)]
        case {"text": text, "ents": entities}:  # Doc.to_json
            return [{"text": text, "entities": entities}]
        case {"paragraphs": [*paragraphs]}:  # spaCy 2's training file
            return [record for one in paragraphs for record in _records_in(one, origin, labelled)]
        case {"sentences": [{"tokens": _}, *_] as sentences}:
            return [_sentence(one["tokens"], labelled) for one in sentences]
        case {"data": {**fields}}:  # Label Studio's JSON
            return [{"id": item.get("id"), **fields} | ({"entities": _regions(item, origin)} if labelled else {})]
        case {"annotation_id": _, "annotator": _} if not any(map(_may_be_entities, item.items())):
            return [{**item, "entities": []}]  # its JSON-MIN has no key for a text without entities
    return [item]


def _may_be_entities(field: tuple[str, Any]) -> bool:
    return field[0] in TAGS or isinstance(field[1], list)


def _sentence(tokens: list[Any], labelled: bool) -> dict[str, Any]:
    tags = {"tags": [token["ner"] for token in tokens]} if labelled else {}
    return {"words": [token["orth"] for token in tokens], **tags}


def _regions(task: Mapping[str, Any], origin: str) -> list[Any]:
    done = [one for one in task.get("annotations", task.get("completions", ())) if not one.get("was_cancelled")]
    if not done:
        raise BertjaxError("the task has no annotation, so its entities are not known")
    if len(done) > 1:
        notice_once(f"{origin.rpartition(':')[0]}: of a task's annotations, the ground truth or else the last is read")
    chosen = next((one for one in done if one.get("ground_truth")), done[-1])
    return [region["value"] for region in chosen["result"] if "labels" in region.get("value", ())]
