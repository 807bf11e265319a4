"""The `predict` verb."""

from argparse import ArgumentParser, Namespace

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.base.storage import as_path
from bertjax.cli.verbs import data_keys, load_model, print_json, read_settings


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--top-k", type=int, metavar="K", help="add a ranking of the best K labels; 0 means all")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy this column of FILE; may be repeated")
    add("-o", "--output", metavar="OUT", help="write a .jsonl, .csv or .parquet file, in place of printing")
    add("--zero-shot", action="append", metavar="LABEL", help="for an NLI model, a label to try; may be repeated")
    add("--template", metavar="TEXT", help="the hypothesis of --zero-shot (default: 'This example is {}.')")


def predict(options: Namespace) -> None:
    """Print one JSON line for each record: its label, score, entities or answer."""
    run, output = read_settings(options), options.output and as_path(options.output)
    from bertjax.inference import answer_files

    if output:
        answer_files.check(output)
    if options.template and not options.zero_shot:
        raise BertjaxError("--template is for --zero-shot")
    model = load_model(options, data_keys(options))
    task = model.checked_task(options.top_k)
    if options.zero_shot:
        from bertjax.tasks.zero_shot import TEMPLATE, ZeroShot

        template, top_k = options.template or TEMPLATE, options.top_k or 0
        task = ZeroShot.on(model.checked_task(), options.zero_shot, template, multi_label=False, top_k=top_k)
    answers = model.predict_files([options.file], run.data, task, options.keep)
    if output:
        answer_files.write(answers, output)
        status(f"wrote the answers to {output}")
        return
    for answer in answers:
        print_json(answer)
