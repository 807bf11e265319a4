from typing import NamedTuple

import numpy as np

from bertjax.core.tokenizer import wordpiece
from bertjax.data.corpus.cells import in_chunks, to_cells, tokenize
from bertjax.data.corpus.ring import InMemory, Ring
from bertjax.data.ragged import offsets_of
from tests.support.helpers import TOKENIZER, WORDS

FIRST_WORD = 5
# For tests of what goes on around the model, whose time would go into tracing and compiling it.
NO_LAYERS = {"model": "tiny", "architecture.num_layers": 0, "architecture.hidden_size": 16}
NUMBERS = wordpiece(
    {token: index for index, token in enumerate([*vars(TOKENIZER.special).values(), *map(str, range(20000))])},
    lowercase=True,
)


class Counting(NamedTuple):
    rings: list
    tokens: np.ndarray
    documents: np.ndarray


def counting_corpus(seed, documents=40, longest=150, first=FIRST_WORD):
    """Each token's id is its place in the corpus, so a row shows where its text came from. It has several shards."""
    rng = np.random.default_rng(seed)
    edges = offsets_of(rng.integers(1, longest, documents))
    lines = np.union1d(edges, rng.integers(0, edges[-1], edges[-1] // 10))
    tokens = np.arange(edges[-1], dtype=np.int32) + first
    cells = to_cells(tokens, np.diff(lines), np.isin(lines[:-1], edges))
    cuts = np.sort(rng.choice(np.flatnonzero(cells), 3)) + 1
    return Counting([Ring([InMemory(part) for part in np.split(cells, cuts)])], tokens, edges)


def tokenized(lines):
    return [Ring([InMemory(tokenize(in_chunks(lines), TOKENIZER))])]


def unmasked(batch):
    ids = batch.token_ids.copy()
    np.put_along_axis(ids, batch.masked_positions, batch.targets["masked_lm"], 1)
    return ids


def write_documents(path, count, seed=0):
    rng = np.random.default_rng(seed)
    lines = (
        (" ".join(rng.choice(WORDS, rng.integers(2, 12))) for _ in range(rng.integers(1, 6))) for _ in range(count)
    )
    path.write_text("".join("\n".join(document) + "\n\n" for document in lines))
    return path
