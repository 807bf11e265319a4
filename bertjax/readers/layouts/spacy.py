"""Read spaCy's JSON: `Doc.to_json`, pairs of a text and its annotations, and version 2's training file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bertjax.base.errors import BertjaxError, some
from bertjax.readers import cells
from bertjax.readers.columns import LABEL_SETS, TAGS, Fields, Row, Wanted
from bertjax.readers.layouts.annotations import UNANNOTATED, Export, LabelReader

_Item = tuple[str, Any]
_WRAPPINGS = {"classes", "paragraphs", "sentences"}


def is_doc(fields: Fields) -> bool:
    """Say whether the row has a text with spaCy's entities, categories or tokens."""
    has_cats = isinstance(cells.nested(fields.get("cats")), Mapping | list)
    return "text" in fields and ("ents" in fields or has_cats or _has_token_objects(fields))


def doc_fields(doc: Fields) -> Fields:
    """Return the doc without its tokens, which are ranges of the text where a tagger expects words."""
    if not _has_token_objects(doc):
        return doc
    return {key: cell for key, cell in doc.items() if key != "tokens"}


def doc_labels(export: Export) -> LabelReader | None:
    """Return a reader of the docs' `ents` or `cats`, unless the labels are in another column."""
    if export.wanted == "entities":
        return _entity_reader(export)
    if export.wanted in ("positives", "score") or export.first_of(*LABEL_SETS, "cats") != "cats":
        return None
    return _category_reader(export)


def _entity_reader(export: Export) -> LabelReader | None:
    groups = [doc["spans"] for doc in export.sample if isinstance(doc.get("spans"), Mapping)]
    paths = sorted({f"spans.{name}" for group in groups for name, spans in group.items() if spans})
    if paths and not export.chosen and not any(doc.get("ents") for doc in export.sample):
        raise BertjaxError(f"the docs have spans and no entities; set data.label to one of {some(paths)}")
    key = export.first_of("ents", *TAGS)
    if key == "ents" or (key is None and not export.chosen):
        return _entities
    return None


def _category_reader(export: Export) -> LabelReader:
    stated = [cells.by_class(doc.get("cats")) or {} for doc in export.sample]
    # A file that never states a 0 lists only what is true, so its docs need not have every class.
    states_zeros = not all(all(flags.values()) for flags in stated)
    required: set[str] = set()
    if export.wanted == "labels" and states_zeros:
        required = {name for flags in stated for name in flags}

    def read(doc: Fields) -> Any:
        flags = cells.by_class(doc.get("cats"))
        if doc.get("cats") is None or flags == {}:
            raise BertjaxError(UNANNOTATED)
        if flags and not required.issubset(flags):
            absent = sorted(required.difference(flags))
            raise BertjaxError(f"'cats' lacks {some(absent)}, which to spaCy means that it is not known")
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
    """Yield the values of a JSON file, each after its origin, with spaCy's wrappings taken off."""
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
    """Rejoin each line of `["text", {"entities": ...}]`, which the JSON reader gives as two items."""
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
            return [record for example in filter(None, examples) for record in _records_in(example, wanted)]
        case {"paragraphs": [{"sentences": _}, *_] as paragraphs}:
            return [record for paragraph in paragraphs for record in _records_in(paragraph, wanted)]
        case {"sentences": [{"tokens": _}, *_] as sentences} if wanted == "entities":
            return [_sentence(sentence["tokens"]) for sentence in sentences]
        case {"sentences": [*sentences], "cats": cats} if "text" not in item:
            words = (token["orth"] for sentence in sentences for token in sentence["tokens"])
            return [{"text": item.get("raw") or " ".join(words), "cats": cats or {}}]
    return [item]


def _example(text: str, annotation: Fields) -> Fields:
    """Join a text and its annotations. The entities are ranges of the text, or else a tag for each of its words."""
    entities = annotation.get("entities") or ()
    has_tags = "words" in annotation and any(isinstance(entity, str) for entity in entities)
    fields = {"text": text} | {key: annotation[key] for key in ("entities", "cats") if key in annotation}
    if has_tags:
        fields["words"] = annotation["words"]
        fields["tags"] = fields.pop("entities")
    return fields


def _sentence(tokens: list[Any]) -> Fields:
    return {"words": [token["orth"] for token in tokens], "tags": [token.get("ner", "-") for token in tokens]}
