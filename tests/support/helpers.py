import json
from pathlib import Path

import numpy as np
import pytest

from bertjax import Featurizer, ModelConfig, Sequences
from bertjax.core.schema import flatten, schema, unflatten
from bertjax.formats.tokenizer_files import read_tokenizer

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests/reference"
TINY = ModelConfig(vocab_size=37, hidden_size=16, num_layers=2, num_heads=4, intermediate_size=24, max_positions=32)
TOKENIZER = read_tokenizer(REFERENCE / "hf-safetensors/model/vocab.txt")
WORDS = ["the", "a", "is", "to", "my", "how", "do", "i", "can", "where", "what"]
TOPICS = ["password", "refund", "card"]


def public_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"needs the public data set {name} in ../shared/data")
    return path


def random_params(config, heads=(), seed=0):
    """Every tensor random and large. Default initialisation would hide a swapped or transposed one."""
    rng = np.random.default_rng(seed)
    return unflatten(
        {
            name: rng.normal(spec.role == "scale", 1.2 / config.hidden_size**0.5, spec.shape).astype(np.float32)
            for name, spec in schema(config, heads).items()
        }
    )


def random_sequences(count, seed=0, longest=20):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, longest + 1, count)
    tokens, types = (rng.integers(0, limit, lengths.sum(), np.int32) for limit in (37, 2))
    return Sequences(tokens, types, lengths, {"label": rng.integers(0, 3, count, np.int32)})


def featurizer(max_length=32, tokenizer=TOKENIZER):
    return Featurizer(tokenizer, TINY, max_length)


def write_labelled(path, count, seed=0):
    """Texts whose label is the one topic word in them."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        topic = TOPICS[index % 3]
        rows.append(f"{' '.join(rng.permutation([topic, *rng.choice(WORDS, rng.integers(1, 8))]))},{topic}\n")
    path.write_text("text,label\n" + "".join(rows))
    return path


def logged(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def results(output):
    return json.loads(Path(output, "results.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_trees_close(actual, expected, atol=0.0):
    actual, expected = flatten(actual), flatten(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=atol, rtol=0, err_msg=name, equal_nan=False)
