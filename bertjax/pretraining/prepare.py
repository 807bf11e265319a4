"""What `bertjax prepare` does, and how a run finds a vocabulary that is already made. Neither imports JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from bertjax.base import storage
from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.model_config import PRESETS
from bertjax.core.run_config import RunConfig
from bertjax.core.tokenizer import Tokenizer
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.importing import Overrides
from bertjax.pretraining import shards, vocabulary
from bertjax.pretraining.corpus import Counts, read_lines
from bertjax.pretraining.preparing import Part, Preparation, claim, list_files


def prepare(names: Sequence[str], destination: str, model: str, run: RunConfig, part: Part = Part()) -> Counts | None:
    """The corpus's size, or None while other parts are missing. A preset as `model` gets a new vocabulary."""
    folder, files = storage.as_path(destination), list(list_files(names))
    read = functools.partial(read_lines, data=run.data, document_start=run.pretrain.document_start)
    given = None if model in PRESETS else _read_tokenizer(model, run)
    size = run.architecture.vocab_size or PRESETS.get(model, PRESETS["base"]).vocab_size
    lowercase, strip_accents = run.tokenizer.lowercase is not False, run.tokenizer.strip_accents
    settings = {
        "tokenizer": vocabulary.identify(given) if given else [size, lowercase, strip_accents],
        "columns": [run.data.text, run.data.text_pair],
        "pretrain.document_start": run.pretrain.document_start,
    }
    claim(folder, files, settings)
    if not vocabulary.is_in(folder):

        def texts() -> Iterable[str]:
            return (line.text for line in read(names))

        if not given:
            status("training a WordPiece vocabulary, which reads the text twice")
        vocabulary.write(folder, given or vocabulary.train_wordpiece(texts, size, lowercase, strip_accents))
    preparation = Preparation(folder, files)
    preparation.write_shards(read, vocabulary.read(folder), part)
    return preparation.finish()


def with_corpus_vocabulary(run: RunConfig) -> RunConfig:
    """A preset has no tokenizer of its own, so it takes that of a prepared corpus."""
    if run.model not in PRESETS or run.tokenizer.source is not None:
        return run
    folder = next(filter(None, map(shards.find_prepared, run.data.train)), None)
    return _with_tokenizer(run, folder) if folder else run


def with_saved_vocabulary(run: RunConfig, folder: Path) -> RunConfig:
    """The vocabulary that an earlier attempt trained, so that a resume need not train it again."""
    if run.tokenizer.source is not None or not vocabulary.is_in(folder):
        return run
    any_size = dataclasses.replace(run.architecture, vocab_size=None)  # type: ignore[call-arg]
    return _with_tokenizer(dataclasses.replace(run, architecture=any_size), folder)


def _with_tokenizer(run: RunConfig, folder: Path) -> RunConfig:
    return dataclasses.replace(run, tokenizer=dataclasses.replace(run.tokenizer, source=str(folder)))


def _read_tokenizer(model: str, run: RunConfig) -> Tokenizer:
    """No weights are downloaded for it. A local model is read whole, since its config may say whether it is cased."""
    with contextlib.suppress(BertjaxError):  # it may be a bare vocabulary
        if Path(model).exists() and (tokenizer := read_checkpoint(model, tokenizer=run.tokenizer).tokenizer):
            return tokenizer
    tokenizer = Overrides(tokenizer=dataclasses.replace(run.tokenizer, source=model)).find_tokenizer(None)
    assert tokenizer is not None
    return tokenizer
