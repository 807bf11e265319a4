"""spaCy's JSON: `Doc.to_json`, pairs of a text and its annotations, and version 2's training file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.readers import cells
from bertjax.readers.columns import LABEL_SETS, TAGS, Fields, Row, Wanted
from bertjax.readers.layouts.annotations import UNANNOTATED, Export, LabelReader

_Item = tuple[str, Any]
_WRAPPINGS = {"classes", "paragraphs", "sentences"}


def is_doc(fields: Fields) -> bool:
    has_cats = isinstance(cells.nested(fields.get("cats")), Mapping | list)
    return "text" in fields and ("ents" in fields or has_cats or _has_token_objects(fields))


def doc_fields(doc: Fields) -> Fields:
    """Its tokens are ranges of the text, where a tagger expects words."""
    return {key: cell for key, cell in doc.items() if key != "tokens"} if _has_token_objects(doc) else doc


def doc_labels(export: Export) -> LabelReader | None:
    if export.wanted == "entities":
        groups = [doc["spans"] for doc in export.sample if isinstance(doc.get("spans"), Mapping)]
        paths = sorted({f"spans.{name}" for group in groups for name, spans in group.items() if spans})
        if paths and not export.chosen and not any(doc.get("ents") for doc in export.sample):
            raise BertjaxError(f"the docs have spans and no entities; set data.label to one of {some(paths)}")
        key = export.first_of("ents", *TAGS)
        return _entities if key == "ents" or not (key or export.chosen) else None
    if export.wanted in ("positives", "score") or export.first_of(*LABEL_SETS, "cats") != "cats":
        return None
    stated = [cells.by_class(doc.get("cats")) or {} for doc in export.sample]
    # Where nothing is ever denied, the file lists only what is true.
    denies = export.wanted == "labels" and not all(all(flags.values()) for flags in stated)
    classes = {name for flags in stated for name in flags} if denies else set()

    def read(doc: Fields) -> Any:
        flags = cells.by_class(doc.get("cats"))
        if doc.get("cats") is None or flags == {}:
            raise BertjaxError(UNANNOTATED)
        if flags and (absent := classes - flags.keys()):
            raise BertjaxError(f"'cats' lacks {some(sorted(absent))}, which to spaCy means that it is not known")
        return doc["cats"]

    return read


def _has_token_objects(doc: Fields) -> bool:
    match doc.get("tokens"):
        case [{"start": _}, *_]:
            return True
    return False


def _entities(doc: Fields) -> Any:
    if doc.get("ents") is None:  # a doc that is known to have none has an empty list
        raise BertjaxError(UNANNOTATED)
    return doc["ents"]


def docs_in(items: Iterable[_Item], wanted: Wanted) -> Iterator[_Item]:
    """The values of a JSON file, each after its origin, with spaCy's wrappings taken off."""
    for origin, item in _paired(items):
        if isinstance(item, dict) and _WRAPPINGS.isdisjoint(item):  # most rows, for which matching would be slow
            yield origin, item
            continue
        try:
            records = _records_in(item, wanted)
        except (AttributeError, LookupError, TypeError):
            records = [Row(origin, problem="it is laid out as an export of spaCy, but only in part")]
        for record in records:
            yield origin, record


def _paired(items: Iterable[_Item]) -> Iterator[_Item]:
    """A line of `["text", {"entities": ...}]` comes from the JSON reader as two items."""
    waiting: list[_Item] = []
    for origin, item in items:
        if waiting and _is_annotation(item) and "text" not in item:
            first, text = waiting.pop()
            yield first, [text, item]
            continue
        if waiting:
            yield waiting.pop()
        if isinstance(item, str):
            waiting.append((origin, item))
        else:
            yield origin, item
    yield from waiting


def _is_annotation(item: Any) -> bool:
    return isinstance(item, Mapping) and ("entities" in item or "cats" in item)


def _records_in(item: Any, wanted: Wanted) -> list[Any]:
    match item:
        case [str(text), annotation] if _is_annotation(annotation):
            return [_example(text, annotation)]
        case {"classes": _, "annotations": list(examples)}:  # a list of such pairs
            return [record for one in examples if one for record in _records_in(one, wanted)]
        case {"paragraphs": [{"sentences": _}, *_] as paragraphs}:
            return [record for one in paragraphs for record in _records_in(one, wanted)]
        case {"sentences": [{"tokens": _}, *_] as sentences} if wanted == "entities":
            return [_sentence(one["tokens"]) for one in sentences]
        case {"sentences": [*sentences], "cats": cats} if "text" not in item:
            text = item.get("raw") or " ".join(token["orth"] for one in sentences for token in one["tokens"])
            return [{"text": text, "cats": cats or {}}]
    return [item]


def _example(text: str, annotation: Fields) -> Fields:
    """Its entities are ranges of the text, or else a tag for each of its words."""
    entities = annotation.get("entities") or ()
    has_tags = "words" in annotation and any(isinstance(entity, str) for entity in entities)
    fields = {"text": text} | {key: annotation[key] for key in ("entities", "cats") if key in annotation}
    if has_tags:
        fields["words"] = annotation["words"]
        fields["tags"] = fields.pop("entities")
    return fields


def _sentence(tokens: list[Any]) -> Fields:
    return {"words": [token["orth"] for token in tokens], "tags": [token.get("ner", "-") for token in tokens]}
