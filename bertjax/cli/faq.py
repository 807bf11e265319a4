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
from bertjax.cli.verbs import data_keys, load_model, print_json, read_settings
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
    run = read_settings(options)
    if options.request is not None:
        if given := [name for name in _FOR_FILES if getattr(options, name) is not None]:
            raise BertjaxError(f"--{given[0].replace('_', '-')} does not go with a request; give one or the other")
        print_json(_respond(options, run))
    elif options.support is None or options.queries is None:
        raise BertjaxError("give a REQUEST.json, or both --support and --queries; see `bertjax faq --help`")
    else:
        _answer_files(options, run)


def _respond(options: Namespace, run: RunConfig) -> Any:
    name = "standard input" if options.request == "-" else options.request
    try:
        request = json.loads(sys.stdin.buffer.read() if options.request == "-" else read_text(Path(name).expanduser()))
    except (ValueError, RecursionError) as error:
        raise BertjaxError(f"{name} is not valid JSON: {error}") from None
    keys = {key: getattr(run.faq, key) for key in vars(RequestConfig()) if f"faq.{key}" in options.overrides}
    pipeline = bertjax.FaqPipeline(load_model(options, [f"faq.{key}" for key in keys]), **keys)
    with about(name):
        return pipeline(request)


def _answer_files(options: Namespace, run: RunConfig) -> None:
    from bertjax.readers.rows import Skipped, with_skipped
    from bertjax.retrieval.faq.support_sets import read_questions

    if options.top_k is not None and options.top_k < 1:
        raise BertjaxError(f"--top-k must be at least 1, not {options.top_k}")
    if options.method == "network" and options.out_of_scope:
        raise BertjaxError("--method network chooses no threshold from --out-of-scope; give --threshold")
    rows, records = [], []
    for file, labelled in (options.support, True), (options.queries, None), (options.out_of_scope, False):
        rows.append([] if file is None else list(with_skipped(read_questions([file], run.data, labelled=labelled))))
        records.append([row for row in rows[-1] if not isinstance(row, Skipped)])
        if file is not None and not records[-1]:
            raise BertjaxError(f"there are no questions in {file}")
    from bertjax.retrieval.faq.answering import answer

    given = {name: value for name in ("method", "threshold", "top_k") if (value := getattr(options, name)) is not None}
    answers, summary = answer(load_model(options, data_keys(options)), *records, **given)
    remaining = iter(answers)
    answers = [row._asdict() if isinstance(row, Skipped) else next(remaining) for row in rows[1]]
    if options.json:
        print_json(summary if "accuracy" in summary else summary | {"answers": answers})
        return
    for one in answers:
        print_json(one)
    status(", ".join(f"{name} {round(value, 4) if type(value) is float else value}" for name, value in summary.items()))
