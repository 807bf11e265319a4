"""One short function a verb. Each imports what it needs, so that `--help` and a mistyped key never wait for JAX."""

import json
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertjax.base.notices import notice, status
from bertjax.base.storage import as_path
from bertjax.core.run_config import RunConfig, read_run_config

_SAMPLE_INPUTS = {
    "pretrain": "The cat sat on the [MASK].",
    "choice": '{"context": "The glass fell.", "options": ["It broke.", "It sang."]}',
    "span": '{"question": "Where is the cat?", "context": "The cat sat on the mat."}',
    "embed": '{"text": "Where is my parcel?", "text_pair": "My order has not come."}',
}


def train(options: Namespace) -> None:
    """Pretrain or fine-tune; run again with the same output, it resumes."""
    run = read_run_config(options.config, options.overrides)
    from bertjax.run.training import run_training

    trained = run_training(run)
    _show(trained.results if options.json else trained.results["eval"], options.json)
    text = _SAMPLE_INPUTS.get(str(run.task), "Where is my parcel? It should be here by now.")
    words = ["predict", str(trained.folder), "-"]
    if run.task == "faq":
        words = ["faq", str(trained.folder), "--support", str(run.data.train[0]), "--queries", "-"]
    command = f"echo {shlex.quote(text)} | {_program()} {shlex.join(words)}"
    unscored = "" if run.data.eval else ", with no score as data.eval is not set"
    status(f"Saved the model in {trained.folder}{unscored}. Try it:\n  {command}")


def evaluate(options: Namespace) -> None:
    """Score a model on a labelled file."""
    _read_settings(options)
    from bertjax.inference.model import load

    _show(load(options.model, options.overrides).evaluate(options.file, options.overrides), options.json)


def predict(options: Namespace) -> None:
    """Print one JSON line for each record: its label, score, entities or answer."""
    run = _read_settings(options)
    from bertjax.inference.model import load

    for answer in load(options.model, options.overrides)._predict([options.file], run.data):
        print(json.dumps(answer, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))


def embed(options: Namespace) -> None:
    """Write one vector for each record to a NumPy file."""
    run = _read_settings(options)
    from bertjax.data.records import read_records
    from bertjax.data.vectors import write_vectors
    from bertjax.inference.model import load

    model = load(options.model, options.overrides)
    blocks = model._embed(read_records([options.file], run.data, labelled=False), run.data)
    count = write_vectors(as_path(options.output), blocks, model.embedding_size)
    status(f"wrote {count:,} vectors of {model.embedding_size} numbers to {options.output}")


def export(options: Namespace) -> None:
    """Write a model for serving, and check it in its runtime."""
    _read_settings(options)
    from bertjax.exports.export import check_request
    from bertjax.inference.model import load

    check_request(as_path(options.destination), options.format, options.quantize, options.force)
    model = load(options.model, options.overrides)
    model.export(options.destination, options.format, quantize=options.quantize, force=options.force)
    status(f"wrote the model to {options.destination}; its README.md shows how to run it")


def _read_settings(options: Namespace) -> RunConfig:
    run = read_run_config(None, options.overrides)
    for_training = ("train.", "distill.", "data.train", "data.eval", "output", "model")
    if unused := [key for key in options.overrides if key.startswith(for_training)]:
        notice(f"only `bertjax train` uses {', '.join(unused)}")
    return run


def _show(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
        return
    width = max(map(len, results), default=0)
    for name, value in results.items():
        print(f"{name:{width}}  {value:.4f}" if isinstance(value, float) else f"{name:{width}}  {value}")


def _program() -> str:
    """How to run this bertjax from the user's shell, whose virtual environment may not be active."""
    script = shutil.which("bertjax")
    if script and Path(script).parent == Path(sys.executable).parent:
        return "bertjax"
    python = Path(sys.executable)
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return f"{shlex.quote(str(python))} -m bertjax"
