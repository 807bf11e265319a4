import dataclasses
import shutil

import pytest
from tokenizers import Tokenizer as Pipeline
from tokenizers import models, pre_tokenizers, trainers

from bertjax import Head, ModelConfig
from bertjax.core.checkpoint import Checkpoint
from bertjax.core.schema import MASKED_LM, NEXT_SENTENCE, POOLER
from bertjax.formats.detect import read_checkpoint
from bertjax.formats.tokenizer_files import read_tokenizer
from tests.support.helpers import REFERENCE, ROOT, TOKENIZER, WORDS, random_params

ORIGINAL = read_checkpoint(str(REFERENCE / "hf-safetensors/model"))
CASES = sorted(path.parent.name for path in REFERENCE.glob("*/expected.npz") if (path.parent / "model").exists())
TARGETS = ["native", "hf", "torch", "tf1", "paddle", "megatron"]
LABELS = ["oui", "non", "peut-être"]
HEADS = {
    "none": ((POOLER,), None),
    "pretrain": ((MASKED_LM, NEXT_SENTENCE, POOLER), {"name": "pretrain"}),
    "masked_lm": ((MASKED_LM,), {"name": "pretrain"}),
    "classify": ((Head("classifier", 3), POOLER), {"name": "classify", "labels": LABELS}),
    "multilabel": ((Head("classifier", 3), POOLER), {"name": "multilabel", "labels": LABELS}),
    "regress": ((Head("classifier", 1), POOLER), {"name": "regress", "labels": ["score"]}),
    "tag": ((Head("tagger", 3),), {"name": "tag", "labels": LABELS}),
    "span": ((Head("span"),), {"name": "span"}),
    "choice": ((Head("choice"), POOLER), {"name": "choice"}),
}
# No two sizes alike, and layer 10 sorts before layer 2.
DEEP = ModelConfig(vocab_size=41, hidden_size=30, num_layers=12, num_heads=6, intermediate_size=22, max_positions=19)
SHALLOW = dataclasses.replace(DEEP, num_layers=2)


def sample(kind="classify", config=SHALLOW, tokenizer=TOKENIZER, **changes):
    heads, task = HEADS[kind]
    config = dataclasses.replace(config, **changes)
    return Checkpoint(config, random_params(config, heads), tokenizer, task)


def copy_of(case, tmp_path):
    return shutil.copytree(REFERENCE / case / "model", tmp_path / case)


def public(name):
    path = ROOT.parent / "shared/checkpoints/public" / name
    if not path.exists():
        pytest.skip(f"needs the public checkpoint {name} in ../shared/checkpoints/public")
    return path


def roberta_tokenizer(folder):
    """A byte-level vocabulary of at most 300 tokens, read from RoBERTa's two files."""
    backend = Pipeline(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    folder.mkdir()
    backend.model.save(str(folder))
    return read_tokenizer(folder / "vocab.json")
