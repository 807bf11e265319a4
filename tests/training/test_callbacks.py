from pathlib import Path

import numpy as np
import pytest

import bertjax
from bertjax.training.checkpoint_folder import complete_steps
from tests.support.corpora import NO_LAYERS
from tests.support.helpers import logged, results


def test_events_come_in_order_with_the_logged_metrics(classify):
    config = classify | NO_LAYERS | {"train.log_every": 2, "train.eval_every": 3, "train.checkpoint_every": 4}
    events, saved = [], {}

    def watch(event):
        events.append(event)
        saved[event.kind, event.step] = complete_steps(Path(config["output"], "checkpoints"))
        return 17  # as `file.write` would

    bertjax.train(config, callbacks=[watch])
    assert [f"{kind} {step}" for kind, step, _ in events] == [
        *("log 2", "log 3", "eval 3", "log 4", "checkpoint 4"),
        *("log 6", "eval 6", "checkpoint 6"),
    ]
    entries = logged(config["output"])
    assert [event.metrics["loss"] for event in events if event.kind == "log"] == [entry["loss"] for entry in entries]
    assert events[2].metrics == entries[1]["eval"] and saved["checkpoint", 4] == [4]


@pytest.mark.parametrize(("kind", "step"), [("log", 4), ("eval", 3), ("checkpoint", 5)])
def test_true_ends_the_run_there_with_its_model_saved_and_scored(classify, kind, step):
    config = classify | NO_LAYERS | {"train.eval_every": 3, "train.checkpoint_every": 5}
    bertjax.train(config, callbacks=[lambda event: np.bool_(event[:2] == (kind, step))])
    output = Path(config["output"])
    assert results(output)["train"]["steps"] == logged(output)[-1]["step"] == step
    assert complete_steps(output / "checkpoints") == [step]
    assert bertjax.load(output / "model").evaluate(config["data.eval"]) == pytest.approx(
        results(output)["eval"], abs=1e-6
    )


def test_a_bare_function_is_refused(classify):
    with pytest.raises(bertjax.BertjaxError, match="a list of functions"):
        bertjax.train(classify, callbacks=print)
