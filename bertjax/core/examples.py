"""What a record holds for the tasks that read more than a text or a pair."""

from typing import NamedTuple


class Choices(NamedTuple):
    context: str
    options: tuple[str, ...]


class Words(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...] | None = None
    """Each word's characters in `text`, where the input was split into words; else the tokenizer splits it"""


class Entity(NamedTuple):
    """A labelled range of characters."""

    start: int
    end: int
    label: str


class Question(NamedTuple):
    question: str
    context: str
    id: str | None = None


class Answer(NamedTuple):
    text: str
    start: int
    """`context[start:]` starts with `text`"""
