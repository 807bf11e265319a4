"""Tasks and their config sections by name. Our own are named and not imported, as they lie in the packages above."""

import dataclasses
import pkgutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from bertjax.base.errors import BertjaxError, suggest

Kind = TypeVar("Kind", bound=type)

BUILT_IN = {
    "pretrain": "bertjax.tasks.pretrain:Pretrain",
    "classify": "bertjax.tasks.classify:Classify",
    "multilabel": "bertjax.tasks.multilabel:Multilabel",
    "regress": "bertjax.tasks.regress:Regress",
    "rerank": "bertjax.tasks.rerank:Rerank",
    "choice": "bertjax.tasks.choice:Choice",
    "tag": "bertjax.tasks.tag:Tag",
    "span": "bertjax.tasks.span:Span",
    "embed": "bertjax.tasks.embed:Embed",
    "faq": "bertjax.retrieval.faq.task:Faq",
}
_SECTIONS = {
    "pretrain": "bertjax.data.corpus.config:PretrainConfig",
    "corpus": "bertjax.data.corpus.config:CorpusConfig",
    "classify": "bertjax.tasks.config:ClassifyConfig",
    "multilabel": "bertjax.tasks.config:MultilabelConfig",
    "tag": "bertjax.tasks.config:TagConfig",
    "span": "bertjax.tasks.config:SpanConfig",
    "embed": "bertjax.tasks.config:EmbedConfig",
    "faq": "bertjax.retrieval.faq.config:FaqConfig",
}
REPLACEABLE = {"rerank"}  # programs may have taken these names before bertjax did
TASKS: dict[str, str | type] = dict(BUILT_IN)


def register_task(kind: Kind) -> Kind:
    """A class decorator that makes a task known by its `name`, to configs and to saved models.

    Args:
        kind: A frozen dataclass that subclasses `bertjax.Task`. Its fields become the keys of the section `[name]`.

    Returns:
        The same class.

    Examples:
        >>> @bertjax.register_task
        ... @dataclasses.dataclass(frozen=True)
        ... class Length(bertjax.Task):
        ...     name = "length"
        ...     def losses(self, outputs, batch, heads): ...
        ...     def decode(self, readout, dataset, featurizer): ...
        ...     heads = ()
        >>> bertjax.load(folder, {"task": "length"}).task
        Length()
    """
    name = getattr(kind, "name", None)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(name, str)):
        raise BertjaxError(f"{kind!r} is not a task: it must be a subclass of bertjax.Task with a name")
    if name in BUILT_IN.keys() - REPLACEABLE and find_task(name) is not kind:
        raise BertjaxError(f"{name!r} is a task of bertjax's own; give {kind.__name__} another name")
    try:
        hash(kind())
    except TypeError as error:
        raise BertjaxError(
            f"{kind.__name__} must be whole and frozen, with a default for each field: {error}"
        ) from None
    TASKS[name] = kind
    return kind


def find_task(name: str) -> Any:
    """The class for a config's `task`: a name, or `module:Class`, which is looked for in the working directory too."""
    if ":" in name:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            return register_task(pkgutil.resolve_name(name))
        except (ImportError, AttributeError, ValueError) as error:
            raise BertjaxError(f"cannot import the task {name!r}: {error}") from None
    if name not in TASKS:
        raise BertjaxError(f"unknown task {name!r}; {suggest(name, TASKS)}")
    return pkgutil.resolve_name(kind) if isinstance(kind := TASKS[name], str) else kind


def sections(wanted: Collection[str]) -> dict[str, type]:
    """The dataclass of each of our sections, and of the `wanted` ones that are a user's task."""
    outside = {name: find_task(name) for name in TASKS if name in wanted and name not in BUILT_IN}
    return outside | {name: pkgutil.resolve_name(kind) for name, kind in _SECTIONS.items()}
