"""One short function a verb. Each imports what it needs, so that `--help` and a mistyped key never wait for JAX."""

import json
import os
import re
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import bertjax
from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.base.storage import as_path
from bertjax.cli.streams import escaped
from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.parallel import preemption

_FOR_LOADING = ("architecture.", "tokenizer.", "compute.", "train.")
_SAMPLE_INPUTS = {
    "pretrain": "The cat sat on the [MASK].",
    "choice": '{"context": "The glass fell.", "options": ["It broke.", "It sang."]}',
    "span": '{"question": "Where is the cat?", "context": "The cat sat on the mat."}',
    "rerank": '{"query": "Where is my parcel?", "passage": "Orders come within a week."}',
    "embed": '{"text": "Where is my parcel?", "text_pair": "My order has not come."}',
}


def train(options: Namespace) -> None:
    """Pretrain or fine-tune; run again with the same output, it resumes."""
    with preemption.deferring_interrupts(second_kills=True):
        run = read_run_config(options.config, options.overrides)
        from bertjax.training.train import run_training

        _cache_compilations()
        trained = run_training(run)
    _show(trained.results if options.json else trained.results["eval"], options.json)
    text = _SAMPLE_INPUTS.get(str(run.task), "Where is my parcel? It should be here by now.")
    words = ["predict", str(trained.folder), "-"]
    if run.task == "faq":
        words = ["faq", str(trained.folder), "--support", str(run.data.train[0]), "--queries", "-"]
    command = f"echo {shlex.quote(text)} | {_program()} {shlex.join(words)}"
    unscored = "" if trained.results["eval"] else ", with no score as data.eval is not set; see data.eval_share"
    status(f"Saved the model in {trained.folder}{unscored}. Try it:\n  {command}")


def evaluate(options: Namespace) -> None:
    """Score a model on a labelled file."""
    read_settings(options)
    own = {key: value for key, value in options.overrides.items() if not key.startswith(_FOR_LOADING)}
    model = load_model(options, kept_back=own.keys() - {"task"})
    results = model.evaluate(options.file, own, report=options.report)
    if options.json or not options.report:
        return _show(results, options.json)
    from bertjax.tasks.reports.tables import as_text, tables_of

    _show({name: value for name, value in results.items() if not isinstance(value, dict | list)}, as_json=False)
    for table in tables_of(results):
        print(f"\n{as_text(table)}")


def export(options: Namespace) -> None:
    """Write a model for serving, and check it in its runtime."""
    read_settings(options)
    from bertjax.formats.exports.export import check_request

    check_request(as_path(options.destination), options.format, options.quantize, options.force)
    load_model(options).export(options.destination, options.format, quantize=options.quantize, force=options.force)
    status(f"wrote the model to {options.destination}; its README.md shows how to run it")


def prepare(options: Namespace) -> None:
    """Tokenize a corpus, or with task=NAME its examples, into shards to train on; run again, it resumes."""
    run = read_run_config(None, options.overrides)
    part = re.fullmatch(r"(\d+)/(\d+)", options.part)
    if not part or int(part[1]) >= int(part[2]):
        raise BertjaxError(f"--part must be I/N, with I from 0 to N - 1, not {options.part!r}")
    if run.task not in (None, "pretrain"):
        return _prepare_examples(options, run, int(part[2]))
    from bertjax.data.corpus.prepare import Part, prepare

    counts = prepare(options.files, options.output, options.tokenizer, run, Part(int(part[1]), int(part[2])))
    if counts:
        size = f"{counts.tokens:,} tokens in {counts.documents:,} documents"
        status(f"prepared {size}; pretrain on them with data.train={options.output}")
    else:
        status(f"part {options.part} is done; the corpus is ready when the other parts are")
    if options.json:
        print(json.dumps({"complete": bool(counts), **(counts._asdict() if counts else {})}))


def _prepare_examples(options: Namespace, run: RunConfig, parts: int) -> None:
    if parts > 1:
        raise BertjaxError("--part is for a corpus; prepare each machine's files into a folder, and train on them all")
    from bertjax.training.prepare_examples import prepare_examples

    counts = prepare_examples(options.files, options.output, options.tokenizer, run)
    status(f"prepared {counts['examples']:,} examples; train on them with task={run.task} data.train={options.output}")
    if options.json:
        print(json.dumps({"complete": True, **counts}))


def load_model(options: Namespace, kept_back: Collection[str] = ()) -> "bertjax.Model":
    """`load` names the keys that it does not use, so those that the verb itself uses are `kept_back`."""
    with preemption.deferring_interrupts(second_kills=True):  # an import that is broken off may crash
        _cache_compilations()
        load = bertjax.load
    return load(options.model, {key: value for key, value in options.overrides.items() if key not in kept_back})


def data_keys(options: Namespace) -> set[str]:
    """Those that say how to read a verb's file."""
    others: tuple[str, ...] = "data.train", "data.eval", "data.labels", "data.max_length", "data.corpus", "data.queries"
    others += ("data.eval_share",)
    return {key for key in options.overrides if key.startswith("data.") and key not in others}


def print_json(content: Any) -> None:
    print(escaped(json.dumps(content, ensure_ascii=sys.stdout.encoding not in ("utf-8", "UTF-8"), default=str)))


def _cache_compilations() -> None:
    """So that a second run starts at once, unless the user has chosen a folder or there is nowhere to write."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bertjax", "xla")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))


def read_settings(options: Namespace) -> RunConfig:
    """Before the model is loaded, so that a mistyped key does not wait for it."""
    return read_run_config(None, options.overrides)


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
