"""What a config key affects, which is written on the key or on its section."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Section = TypeVar("Section", bound=type)


@dataclass(frozen=True)
class Effects:
    """What a key's value matters to. A key that says nothing, such as one of a user's task, has these defaults."""

    on_resume: Literal["fixed", "recipe", "free"] = "fixed"
    """A run cannot resume once a `fixed` key has changed. Its `recipe` may change while steps are left, as for a lower
    rate after a divergence. A `free` key leaves the result as it is, or is covered by a fingerprint or the steps."""
    on_card: Literal["if_set", "always", "never", "as_files"] = "if_set"
    """When the model's provenance lists the key among its settings. `as_files` lists it among the data instead."""
    per_host: bool = False
    """Whether hosts may give it different values, as they may reach the same files by different paths."""
    training_only: bool = False
    """Whether only `bertjax train` uses it."""
    for_loading: bool = False
    """Whether a command that loads a model and then uses it gives the key to the loading."""
    replaced_by: str | None = None
    """The key of the same section that, as an override, takes this one's place."""


def key(default: Any, **effects: Any) -> Any:
    """Return a dataclass field with this default, and with those of its `Effects` that differ from its section's."""
    return dataclasses.field(default=default, metadata={"effects": effects})


def section(**effects: Any) -> Callable[[Section], Section]:
    """Return a class decorator that gives these `Effects` to every key of a section."""

    def decorate(section_class: Section) -> Section:
        section_class._effects = Effects(**effects)  # type: ignore[attr-defined]
        return section_class

    return decorate


def effects_of(config: Any, name: str) -> Effects:
    """Return what a dotted key of this config or section affects. A name that is no key gets the defaults."""
    first, _, rest = name.partition(".")
    field = config.__dataclass_fields__.get(first)
    if field is None:
        return Effects()
    if rest and dataclasses.is_dataclass(getattr(config, first)):
        return effects_of(getattr(config, first), rest)
    of_section = getattr(config, "_effects", Effects())
    return dataclasses.replace(of_section, **field.metadata.get("effects", {}))


def replacement_of(config: Any, name: str) -> str | None:
    """Return the dotted key that, as an override, takes this one's place."""
    replacement = effects_of(config, name).replaced_by
    if replacement is None:
        return None
    section_name, dot, _ = name.rpartition(".")
    return section_name + dot + replacement
