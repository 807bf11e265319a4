"""The `faq` verb."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import bertjax
from bertjax.base.errors import BertjaxError, about
from bertjax.base.files import read_text
from bertjax.base.notices import status
from bertjax.cli.common import data_keys, flag, load_model, print_json, read_settings
from bertjax.core.data_config import DataConfig
from bertjax.core.run_config import RunConfig
from bertjax.formats.modelscope import RequestConfig

_FOR_FILES = ("support", "queries", "method", "out_of_scope", "threshold", "top_k")


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("request", metavar="REQUEST.json", nargs="?", help="a request as ModelScope takes it; - is standard input")
    add("--support", metavar="FILE", help="example questions and their labels")
    add("--queries", metavar="FILE", help="the questions to answer, with labels or without; - is standard input")
    methods = ("auto", "prototype", "nearest", "probe", "network")
    add("--method", choices=methods, help="auto, the default, picks by cross-validation; network is the model's own")
    add("--out-of-scope", metavar="FILE", help="questions that should get no answer, to set the threshold by")
    add("--threshold", type=float, help="the least score that gets an answer, in place of the one that is chosen")
    add("--top-k", type=int, metavar="K", help="labels to rank for each question (default: 3)")
    add("--json", action="store_true", help="print one JSON object: the figures, or the answers if there are no labels")


def faq(options: Namespace) -> None:
    """Route questions to answers, from a few example questions for each."""
    config = read_settings(options)
    if options.request is not None:
        for name in _FOR_FILES:
            if getattr(options, name) is not None:
                raise BertjaxError(f"{flag(name)} does not go with a request; give one or the other")
        print_json(_respond(options, config))
    elif options.support is None or options.queries is None:
        raise BertjaxError("give a REQUEST.json, or both --support and --queries; see `bertjax faq --help`")
    else:
        _answer_files(options, config)


def _respond(options: Namespace, config: RunConfig) -> Any:
    """Return the response to ModelScope's request."""
    is_piped = options.request == "-"
    name = "standard input" if is_piped else options.request
    try:
        content = sys.stdin.buffer.read() if is_piped else read_text(Path(name).expanduser())
        request = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BertjaxError(f"{name} is not valid JSON: {error}") from None
    keys = {key: getattr(config.faq, key) for key in vars(RequestConfig()) if f"faq.{key}" in options.overrides}
    model = load_model(options, [f"faq.{key}" for key in keys])
    pipeline = bertjax.FaqPipeline(model, **keys)
    with about(name):
        return pipeline(request)


def _answer_files(options: Namespace, config: RunConfig) -> None:
    """Answer the questions of `--queries` from the examples of `--support`."""
    from bertjax.readers.rows import Skipped

    if options.top_k is not None and options.top_k < 1:
        raise BertjaxError(f"--top-k must be at least 1, not {options.top_k}")
    if options.method == "network" and options.out_of_scope:
        raise BertjaxError("--method network chooses no threshold from --out-of-scope; give --threshold")
    support, _ = _read(options.support, config.data, labelled=True)
    queries, query_rows = _read(options.queries, config.data, labelled=None)
    out_of_scope, _ = _read(options.out_of_scope, config.data, labelled=False)
    from bertjax.retrieval.faq.answering import answer

    model = load_model(options, data_keys(options))
    choices = {"method": options.method, "threshold": options.threshold, "top_k": options.top_k}
    given = {name: value for name, value in choices.items() if value is not None}
    answers, summary = answer(model, support, queries, out_of_scope, **given)

    # A row that was skipped keeps its place among the answers.
    remaining = iter(answers)
    lines = [row._asdict() if isinstance(row, Skipped) else next(remaining) for row in query_rows]
    if options.json:
        if "accuracy" not in summary:
            summary["answers"] = lines
        print_json(summary)
        return
    for line in lines:
        print_json(line)
    rounded = {name: round(value, 4) if type(value) is float else value for name, value in summary.items()}
    status(", ".join(f"{name} {value}" for name, value in rounded.items()))


def _read(file: str | None, data: DataConfig, *, labelled: bool | None) -> tuple[list[Any], list[Any]]:
    """Return a file's questions, and all its rows: the questions with the skipped rows in their places."""
    from bertjax.readers.rows import Skipped, with_skipped
    from bertjax.retrieval.faq.support_sets import read_questions

    if file is None:
        return [], []
    rows = list(with_skipped(read_questions([file], data, labelled=labelled)))
    questions = [row for row in rows if not isinstance(row, Skipped)]
    if not questions:
        raise BertjaxError(f"there are no questions in {file}")
    return questions, rows
