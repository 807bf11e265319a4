"""Reaches each part of the interface through public names alone, so that it works on the release too."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import bertjax

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "model_v1"
PINNED = Path(__file__).with_name("interface.json")


class Handed(BaseException):
    """Carries a task's arguments out of the call that gave them."""


@dataclasses.dataclass(frozen=True)
class Spy(bertjax.Task):
    name = "spy"
    heads = (bertjax.Head("pooler"), bertjax.Head("classifier", 3))

    @classmethod
    def for_run(cls, run, previous):
        raise Handed(run)

    def losses(self, outputs, batch, heads):
        return {}

    def decode(self, readout, dataset, featurizer):
        raise Handed(dataset, featurizer)


def handed_by(function, *arguments):
    try:
        function(*arguments)
    except Handed as handed:
        return handed.args
    raise AssertionError("the task was never called")


NEEDED = {"task": f"{__name__}:Spy", "model": "tiny", "data.train": "train.csv"}


def run_with(keys):
    """The `run` that a task is handed."""
    return handed_by(bertjax.batch_at, NEEDED | keys)[0]


def follow(value, dotted):
    return functools.reduce(getattr, dotted.split("."), value)


@functools.cache
def owners():
    """Whatever has public members: an instance where there are attributes, and otherwise the class."""
    model, run = bertjax.load(MODEL), run_with({})
    dataset, featurizer = handed_by(dataclasses.replace(model, task=Spy()).predict, ["my card"])
    pipeline = bertjax.FaqPipeline(model)
    request = {"query_set": ["card"], "support_set": [{"text": "my card", "label": "card"}]}
    return {
        "bertjax": bertjax,
        "bertjax.nn": bertjax.nn,
        "Batch": bertjax.Batch,
        "Head": bertjax.Head,
        "ModelConfig": model.config,
        "Model": model,
        "Model.tokenizer": model.tokenizer,
        "Model.tokenizer.special": model.tokenizer.special,
        "Model.pooling": model.pooling,
        "Model.compute": model.compute,
        "Model.task": model.task,
        "Task": bertjax.Task,
        "run": run,
        **{f"run.{name}": section for name, section in vars(run).items() if dataclasses.is_dataclass(section)},
        "record": dataset.records[0],
        "dataset": dataset,
        "featurizer": featurizer,
        "FaqIndex": bertjax.FaqIndex(model, ["my card", "a refund"], ["card", "refund"], method="nearest"),
        "FaqPipeline": pipeline,
        "FaqPreprocessor": pipeline.preprocessor,
        "FaqPreprocessor()": pipeline.preprocessor(request),
        "Conv2D": bertjax.nn.Conv2D(1, 1),
        "Pool2D": bertjax.nn.Pool2D(),
        "FC": bertjax.nn.FC(1),
        "BatchNorm": bertjax.nn.BatchNorm(),
        "Embedding": bertjax.nn.Embedding((1, 1)),
    }


def member(owner, name):
    """Methods come from the class, so that `self` tells them from class methods."""
    found = getattr(type(owner), name, None)
    return found if inspect.isfunction(found) and not inspect.isclass(owner) else getattr(owner, name)


def plain(value):
    """As JSON would give it back."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def signature(function):
    """Without annotations, nor the `parent` and `name` that Flax appends to a module's fields."""
    is_module = inspect.isclass(function) and hasattr(function, "init_with_output")
    return inspect.Signature(
        [
            one.replace(annotation=one.empty, default=plain(one.default))
            for one in inspect.signature(function).parameters.values()
            if not (is_module and one.name in ("parent", "name"))
        ]
    )


def command_line(*words):
    """The exit status and standard error of `python -m bertjax`, in this process."""
    errors = io.StringIO()
    with mock.patch.object(sys, "argv", ["bertjax", *map(str, words)]), contextlib.redirect_stderr(errors):
        try:
            runpy.run_module("bertjax", run_name="__main__")
        except SystemExit as stop:
            return stop.code, errors.getvalue()
    return 0, errors.getvalue()


@functools.cache
def verbs():
    """Each verb's arguments, by their flag or their place among those without one."""

    def hand_over(parser, *_, **__):
        raise Handed(parser)

    with mock.patch.multiple(argparse.ArgumentParser, parse_args=hand_over, parse_known_args=hand_over):
        [parser] = handed_by(command_line, "--help")
    [commands] = (action for action in parser._actions if action.nargs == argparse.PARSER)
    return {name: _arguments(one) for name, one in {"bertjax": parser, **commands.choices}.items()}


def _arguments(parser):
    described, places = {}, iter(range(1, len(parser._actions) + 1))
    for action in parser._actions:
        for name in action.option_strings or [f"argument {next(places)}"]:
            described[name] = {
                "values": 1 if action.nargs is None else action.nargs,
                "required": action.required,
                "default": None if action.default == argparse.SUPPRESS else action.default,
                "alone": action.const,
                "type": getattr(action.type, "__name__", None),
                "choices": action.choices and list(action.choices),
            }
    return described


def preset(name):
    """Its architecture, without making its weights."""
    keys = {"task": f"{__name__}:Sizes", "model": name, "tokenizer.source": STORED / "inputs/vocab.txt"}
    return plain(handed_by(bertjax.batch_at, keys | {"data.train": [("my card", "card")]})[0].config)


@dataclasses.dataclass(frozen=True)
class Sizes(Spy):
    name = "sizes"

    @classmethod
    def for_run(cls, run, previous):
        return cls()

    def featurize(self, records, featurizer):
        raise Handed(featurizer)
