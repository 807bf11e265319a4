"""Parse the command line, run one verb, and turn a user's mistake into one line."""

import argparse
import re
import sys
import threading
from _thread import interrupt_main
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any, NoReturn

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import one_call
from bertjax.base.settings import Typed
from bertjax.cli import checkpoints, embed, faq, hardware, predict, retrieval, serve, streams, verbs

_SETTING = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BertjaxError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    with streams.guarded(), _keeping_interrupts(), one_call():
        try:
            options = _parse(sys.argv[1:] if arguments is None else arguments)
            from bertjax.cli import outputs  # `--help` need not wait for the formats

            outputs.check(options)
            code = options.run(options)
            sys.stdout.flush()
        except BertjaxError as error:
            print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
        except BrokenPipeError:  # as in `bertjax predict ... | head`
            return 141
    return code or 0


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that meets a finalizer or JAX's garbage callback, so it is sent again."""
    previous = sys.unraisablehook

    def hook(lost: Any) -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, interrupt_main).start()
        else:
            previous(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """`key=value` pairs may stand anywhere. Write ./a=b for a path that looks like one."""
    pairs = [_SETTING.fullmatch(argument) for argument in arguments]
    options = _build_parser().parse_args([word for word, pair in zip(arguments, pairs, strict=True) if not pair])
    options.overrides = {pair[1]: Typed(pair[2]) for pair in pairs if pair}
    return options


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bertjax", description="BERT in JAX and Flax, built for TPU speed.")
    parser.add_argument("--version", action="version", version=f"bertjax {_version()}")
    commands = parser.add_subparsers(title="verbs", dest="verb", metavar="VERB", required=True)

    def verb(
        name: str, run: Callable[[argparse.Namespace], int | None], *, on_files: bool = False, on_model: bool = False
    ) -> argparse.ArgumentParser:
        epilog = "Any number of key=value arguments set config keys, as in data.max_length=64."
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, epilog=epilog)
        command.set_defaults(run=run)
        if on_files or on_model:
            command.add_argument("model", metavar="MODEL", help="a Hub name, a folder, a file or a TensorFlow prefix")
        else:
            command.add_argument("config", metavar="CONFIG.toml", nargs="?", help="the run's settings")
        if on_files:
            command.add_argument("file", metavar="FILE", help="CSV, TSV, JSON, JSON Lines or text; - is standard input")
        return command

    train = verb("train", verbs.train)
    evaluate = verb("eval", verbs.evaluate, on_files=True)
    evaluate.add_argument("--report", action="store_true", help="add each label's scores, confusions and mistakes")
    predict.add_arguments(verb("predict", predict.predict, on_files=True))
    embed.add_arguments(verb("embed", embed.embed, on_files=True))
    faq.add_arguments(verb("faq", faq.faq, on_model=True))
    search, mine = verb("search", retrieval.search, on_model=True), verb("mine", retrieval.mine, on_model=True)
    retrieval.add_arguments(search, mine)
    serve.add_arguments(verb("serve", serve.serve, on_model=True))
    convert = verb("convert", checkpoints.convert, on_model=True)
    convert.add_argument(
        "--to", metavar="FORMAT", default="native", help="native (the default), hf, torch, tf1, paddle or megatron"
    )
    export = verb("export", verbs.export, on_model=True)
    export.add_argument("--format", required=True, help="hf, peft, onnx, savedmodel or stablehlo")
    export.add_argument("--quantize", metavar="int8", help="for onnx: a quarter of the size, and faster")
    for command in convert, export:
        command.add_argument("destination", metavar="DEST", help="the folder to write")
        command.add_argument("--force", action="store_true", help="replace the model in DEST; its other files stay")
    inspect = verb("inspect", checkpoints.inspect, on_model=True)
    plan, bench, doctor = verb("plan", hardware.plan), verb("bench", hardware.bench), verb("doctor", hardware.doctor)
    hardware.add_arguments(plan, bench)
    prepare = commands.add_parser("prepare", help=verbs.prepare.__doc__, description=verbs.prepare.__doc__)
    prepare.set_defaults(run=verbs.prepare)
    prepare.add_argument("files", metavar="FILE", nargs="+", help="text, JSON Lines or Parquet; globs and gs:// too")
    prepare.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    prepare.add_argument("--tokenizer", metavar="MODEL", required=True, help="a preset trains a new vocabulary")
    prepare.add_argument("--part", metavar="I/N", default="0/1", help="do only share I of N, counted from 0")
    for command in train, evaluate, inspect, prepare, plan, bench, doctor:
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _version() -> str:
    try:
        return metadata.version("bertjax")
    except metadata.PackageNotFoundError:
        return "(not installed)"
