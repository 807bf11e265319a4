"""Everything in interface.json, which the release wrote, is still there. Additions pass."""

import dataclasses
import inspect
import json
from inspect import Parameter

import jax
import pytest

import bertjax
from tests.compatibility import interface
from tests.compatibility.interface import command_line, follow, member, owners, plain, run_with, signature, verbs

PINNED = json.loads(interface.PINNED.read_text())
OUTPUTS = (
    *("last_hidden_state", "pooler_output", "logits", "nsp_logits"),
    *("start_logits", "end_logits", "sentence_embedding"),
)
BATCH = "token_ids", "type_ids", "positions", "sequence_ids", "starts", "masked_positions", "targets", "weights"
STARRED = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def parse(parameters):
    return inspect.signature(eval(f"lambda {parameters[1:-1]}: None"))


def keeps(old, new):
    """A default that is a dataclass may gain fields."""
    if isinstance(old, dict) and old and isinstance(new, dict):
        return old.items() <= new.items()
    return old == new and isinstance(old, bool) == isinstance(new, bool)


def broken_calls(old, new):
    """The parameters through which a call that suited `old` fails, or means something else, with `new`."""
    broken, places = [], list(new.parameters)
    for place, was in enumerate(old.parameters.values()):
        now = new.parameters.get(was.name)
        if was.kind in STARRED:
            holds = any(one.kind == was.kind for one in new.parameters.values())
        elif now is None or not (was.default is was.empty or keeps(was.default, now.default)):
            holds = False
        elif was.kind == was.KEYWORD_ONLY:
            holds = now.kind in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD)
        else:
            holds = now.kind == was.kind and places.index(was.name) == place
        if not holds:
            broken.append(was.name)
    added = [one for name, one in new.parameters.items() if name not in old.parameters and one.kind not in STARRED]
    return broken + [one.name for one in added if one.default is one.empty]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", []),
        ("(a=None, b=1, c=2, **more)", []),
        ("(a, *, c=2)", ["b"]),
        ("(a, d=0, b=1, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b, *, c=3)", ["b", "c"]),
        ("(a, b=1, *, c=2, d)", ["d"]),
        ("(a, /, b=True, *, c=2)", ["a", "b"]),
    ],
)
def test_additions_pass_and_other_changes_do_not(new, broken):
    assert broken_calls(parse("(a, b=1, *, c=2)"), parse(new)) == broken


@pytest.mark.parametrize("name", PINNED["python"])
def test_members_and_their_arguments(name):
    owner, problems = owners()[name], {}
    for key, pinned in PINNED["python"][name].items():
        if not hasattr(owner, key) or (inspect.ismodule(owner) and key not in owner.__all__):
            problems[key] = "is gone"
        elif pinned == "attribute":
            if inspect.ismethod(getattr(owner, key)):
                problems[key] = "became a method"
        elif pinned != "class" and (broken := broken_calls(parse(pinned), signature(member(owner, key)))):
            problems[key] = f"changed {broken}; it took {pinned}"
    assert problems == {}


def test_outputs_are_a_named_tuple_of_seven():
    outputs = bertjax.Outputs(*range(7))
    first, *_, last = outputs
    assert isinstance(outputs, tuple) and (first, last, len(outputs), outputs[2], outputs[-2:]) == (0, 6, 7, 2, (5, 6))
    assert outputs._fields == bertjax.Outputs._fields == OUTPUTS
    assert [getattr(outputs, name) for name in OUTPUTS] == list(outputs) == list(range(7))
    assert list(outputs._asdict().items()) == list(zip(OUTPUTS, range(7), strict=True))
    assert bertjax.Outputs(**outputs._asdict()) == bertjax.Outputs._make(range(7)) == outputs
    assert tuple(bertjax.Outputs(1, logits=2)) == (1, None, 2, None, None, None, None)
    replaced, doubled = outputs._replace(logits=9), jax.tree.map(lambda x: 2 * x, outputs)
    assert isinstance(replaced, bertjax.Outputs) and tuple(replaced) == (0, 1, 9, 3, 4, 5, 6)
    assert isinstance(doubled, bertjax.Outputs) and tuple(doubled) == (0, 2, 4, 6, 8, 10, 12)
    assert jax.tree.leaves(outputs) == list(range(7))


def test_batches_heads_and_records_are_named_tuples():
    batch = jax.tree.map(lambda x: x + 1, bertjax.Batch(*range(8))._replace(starts=9))
    assert batch._fields[:8] == BATCH and batch[:8] == (1, 2, 3, 4, 10, 6, 7, 8)
    assert bertjax.Head("classifier", 3)[:2] == ("classifier", 3)
    assert owners()["record"]._fields[:3] == ("text", "label", "origin")


@pytest.mark.parametrize(("name", "field"), [("Model", "max_length"), ("ModelConfig", "num_layers")])
def test_a_frozen_dataclass_gives_changed_copies(name, field):
    assert getattr(dataclasses.replace(owners()[name], **{field: 7}), field) == 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(owners()[name], field, 7)


def test_a_task_needs_no_more_methods_and_errors_are_exceptions():
    assert bertjax.Task.__abstractmethods__ <= {"heads", "losses", "decode"}
    assert issubclass(bertjax.BertjaxError, Exception)


@pytest.mark.parametrize("verb", PINNED["command line"])
def test_verbs_flags_and_choices(verb):
    pinned, today = PINNED["command line"][verb], verbs()[verb]
    assert [name for name in pinned if name not in today] == []
    assert [name for name, now in today.items() if now["required"] and not pinned.get(name, {}).get("required")] == []
    for name, was in pinned.items():
        now = today[name]
        assert now["values"] in (was["values"], *{1: "?+*", "?": "*", "+": "*"}.get(was["values"], ())), name
        assert now["choices"] is None or set(was.get("choices", ())) <= set(now["choices"]), name
        assert all(now[key] == was[key] for key in was.keys() & {"default", "alone", "type"}), name


@pytest.mark.parametrize(
    ("words", "choices"),
    [
        (["convert", "--to"], ["native", "hf", "torch", "tf1", "paddle", "megatron"]),
        (["export", "--format"], ["hf", "onnx", "savedmodel", "stablehlo"]),
        (["export", "--format", "onnx", "--quantize"], ["int8"]),
    ],
)
def test_choices_that_the_parser_does_not_list(words, choices, tmp_path):
    """With an empty folder for a model, a known choice fails later than an unknown one, and so in other words."""

    def error(choice):
        return command_line(words[0], tmp_path, tmp_path / "out", *words[1:], choice)[1]

    refusal = error("bogus").partition(";")[0]
    assert "bogus" in refusal
    assert [choice for choice in choices if refusal.replace("bogus", choice) in error(choice)] == []


@pytest.mark.parametrize("section", PINNED["config"])
def test_config_keys_keep_their_defaults_and_values(section, monkeypatch):
    monkeypatch.chdir(interface.STORED)
    defaults = run_with({})
    for key, pinned in PINNED["config"][section].items():
        if "default" in pinned:
            assert keeps(pinned["default"], plain(follow(defaults, key))), key
        for value in pinned["takes"]:
            assert plain(follow(run_with({key: value}), key)) in (value, [value], str(value)), key


@pytest.mark.parametrize("preset", PINNED["presets"])
def test_presets(preset):
    assert keeps(PINNED["presets"][preset], interface.preset(preset))
