"""Tiny runs, and what is compared of them. Paths are relative to a copy of tests/stored/inputs."""

import json
from pathlib import Path

import jax
import numpy as np

STORED = Path(__file__).parents[1] / "stored"
MODEL = STORED / "model_v1"
SMALL = {
    "model": "tiny",
    "tokenizer.source": "vocab.txt",
    "architecture.hidden_size": 8,
    "architecture.intermediate_size": 8,
    "architecture.num_layers": 0,  # a layer doubles the time to compile, so only some runs have any
    "architecture.max_positions": 24,
    "architecture.init_std": 0.4,  # so that every weight and every dropout mask shows in the loss
}
RECIPE = {
    "output": "run",
    "train.batch_size": 8,
    "train.learning_rate": 0.02,
    "train.epsilon": 1e-3,  # or Adam would blow up the rounding noise that is the key bias's whole gradient
    "train.dropout": 0.2,
    "train.seed": 5,
    "train.steps": 6,
    "train.log_every": 1,
}


def _run(task, data=None, **sections):
    keys = {f"{section}.{key}": value for section, table in sections.items() for key, value in table.items()}
    return SMALL | RECIPE | {"task": task, "data.train": data or f"{task}.jsonl"} | keys


CLASSIFY = _run("classify")
_HELD_OUT = {"data.eval": "held_out.jsonl", "train.eval_every": 2}
INTERRUPTED = {
    "lamb": _run(
        "classify",
        architecture={"num_layers": 2},
        train={"optimizer": "lamb", "freeze_layers": 1, "layer_decay": 0.5, "weight_decay": 0.1},
    ),
    "best": _run("classify", train={"best_by": "accuracy"}) | _HELD_OUT,
    "unlogged": _run("classify") | _HELD_OUT,
    "pairs": _run("embed", "pairs.jsonl"),
}


def named(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def history(output="run"):
    """What a run has logged and concluded, by flat names, but for timings."""
    found = {}
    for entry in map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()):
        for name in "loss", "grad_norm", "learning_rate":
            found.setdefault(name, []).append(entry[name])
        if "eval" in entry:
            found.setdefault("eval_loss", []).append(entry["eval"]["loss"])
    results = json.loads(Path(output, "results.json").read_text())
    kept = {"best_step": results["train"].get("best_step"), "kept_eval_loss": results["eval"].get("loss")}
    return found | {name: value for name, value in kept.items() if value is not None}


def answers(model):
    ids = np.array([model.tokenizer.encode("Where is my card", "a refund").ids])
    dropped = model.apply(model.params, {"input_ids": ids}, dropout_key=jax.random.key(3))
    return {
        "ids": ids[0].tolist(),
        "logits": model(ids).logits[0].tolist(),
        "logits_with_dropout": dropped.logits[0].tolist(),
        "sentence_embedding": model(ids).sentence_embedding[0].tolist(),
    }
