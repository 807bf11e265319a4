"""`bertjax.SearchIndex`, whose file docs/formats.md specifies."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from bertjax.base.errors import BertjaxError, some
from bertjax.base.notices import notice, one_call
from bertjax.base.storage import PathName, as_path
from bertjax.core.prompts import ROLES
from bertjax.inference.model import Model
from bertjax.parallel.top_k import Scanner, best
from bertjax.readers.decoding import is_unicode
from bertjax.retrieval.arguments import as_list, as_texts, check_count
from bertjax.retrieval.encoder import BiEncoder, CrossEncoder, as_model
from bertjax.retrieval.index_file import SEARCH_INDEX, Seen, one_save_at_a_time
from bertjax.retrieval.vectors import check_same_model

Id = str | int
Hit = dict[str, Any]
_CHANGING = threading.RLock()  # never held while embedding, so one serves every index


class SearchIndex:
    """Documents, embedded once, that are searched exactly on this host's devices. They need fit only in its memory.

    Args:
        model: A model, or what `bertjax.load` takes. Its query and document prompts are used.
        texts: The documents.
        ids: A string or a whole number for each; by default they count from 0. 7 and "7" are one id.
        similarity: "cosine" or "dot"; by default the one that the model declares, or else the cosine.
        max_length: The most tokens in a text; by default the model's.

    Examples:
        >>> index = bertjax.SearchIndex(model, ["my card", "a refund"])
        >>> index.add("my password", ids="login")
        >>> index.remove(0)
        >>> index.save("search.index")
        >>> [hit["id"] for hit in bertjax.SearchIndex.load("search.index", model).search("my password")[0]]
        ['login', 1]
    """

    @one_call()
    def __init__(
        self,
        model: Model | PathName,
        texts: Iterable[str] = (),
        ids: Iterable[Id] | None = None,
        *,
        similarity: str | None = None,
        max_length: int | None = None,
    ) -> None:
        self._encoder = BiEncoder(as_model(model), similarity, max_length)
        self._keep([], [], self._encoder.documents([]), next_id=0)
        self._seen: Seen = {}
        self.add(texts, ids)

    def __len__(self) -> int:
        return len(self._corpus.ids)

    @property
    def ids(self) -> tuple[Id, ...]:
        """In the order in which they were added."""
        return self._corpus.ids

    @property
    def texts(self) -> tuple[str, ...]:
        """One for each of `ids`."""
        return self._corpus.texts

    @property
    def vectors(self) -> np.ndarray:
        """A read-only float32 row for each of `ids`. Its inner product with one of `embed_queries` is the score."""
        return self._corpus.scanner.vectors

    @one_call()
    def embed_queries(self, queries: str | Iterable[str]) -> np.ndarray:
        """The vectors that `search` looks for, to use with another library's index."""
        return self._encoder.queries(as_texts(queries, "queries"))

    @one_call()
    def search(
        self,
        queries: str | Iterable[str],
        top_k: int = 10,
        *,
        rerank: Model | PathName | None = None,
        candidates: int = 100,
    ) -> list[list[Hit]]:
        """Find the documents that are most like each query.

        Args:
            queries: One query or several.
            top_k: How many documents to give for each.
            rerank: A cross-encoder, or what `bertjax.load` takes. Its scores replace the index's.
            candidates: How many documents it reads for each query; never fewer than `top_k`.

        Returns:
            For each query its hits, best first, with an `id`, a `score` and a `text`. Of equals, the older comes first.
        """
        check_count(top_k, "top_k")
        check_count(candidates, "candidates")
        queries, corpus = as_texts(queries, "queries"), self._corpus
        judge = None if rerank is None else CrossEncoder(rerank)
        depth = int(top_k if judge is None else max(top_k, candidates))
        scores, positions = corpus.scanner.top_k(self._encoder.queries(queries), depth)
        if judge is not None:
            logits = judge.scores(queries, [[corpus.texts[at] for at in row] for row in positions])
            scores, order = best(np.reshape(logits, positions.shape), top_k)
            positions = np.take_along_axis(positions, order, 1)
        return [
            [{"id": corpus.ids[at], "score": score, "text": corpus.texts[at]} for score, at in zip(*row, strict=True)]
            for row in zip(scores.tolist(), positions.tolist(), strict=True)
        ]

    @one_call()
    def add(self, texts: str | Iterable[str], ids: Id | Iterable[Id] | None = None) -> None:
        """Add documents. Only they are embedded.

        Args:
            texts: One document or several.
            ids: New ones. By default they count on from the highest number that was ever an id here.
        """
        texts, ids = as_texts(texts, "texts"), None if ids is None else _as_ids(ids)
        self._corpus.new_ids(ids, len(texts))  # before the long part
        vectors = self._encoder.documents(texts)
        with _CHANGING:
            old = self._corpus
            new = old.new_ids(ids, len(texts))
            numbers = (int(one) + 1 for one in map(str, new) if one.isdecimal() and len(one) < 19)
            vectors = np.vstack([old.scanner.vectors, vectors]) if old.ids else vectors
            self._keep([*old.ids, *new], [*old.texts, *texts], vectors, max([old.next_id, *numbers]))

    def remove(self, ids: Id | Iterable[Id]) -> None:
        """Drop documents. The others keep their ids.

        Args:
            ids: One id or several, which the index must have.
        """
        unwanted = set(map(str, _as_ids(ids)))
        with _CHANGING:
            old = self._corpus
            if absent := sorted(unwanted.difference(map(str, old.ids))):
                raise BertjaxError(f"the index has no {some(absent)}, so nothing was removed")
            is_kept = np.array([str(one) not in unwanted for one in old.ids], bool)
            remaining = itertools.compress(old.ids, is_kept)
            self._keep(remaining, itertools.compress(old.texts, is_kept), old.scanner.vectors[is_kept], old.next_id)

    @one_save_at_a_time()
    def save(self, path: PathName) -> None:
        """Write the documents and their vectors, but not the model.

        Args:
            path: The file, which appears whole or not at all. Only an earlier search index is ever replaced, and
                not if another program has saved it since this index read or wrote it.
        """
        corpus, encoder = self._corpus, self._encoder
        manifest = {
            "version": SEARCH_INDEX.version,
            "similarity": encoder.similarity,
            "max_length": encoder.featurizer.max_length,
            "prompts": encoder.prompts,
            "width": encoder.model.embedding_size,
            "next_id": corpus.next_id,
            "ids": corpus.ids,
            "texts": corpus.texts,
        }
        SEARCH_INDEX.write(as_path(path), manifest, {"vectors": corpus.scanner.vectors}, self._seen)

    @classmethod
    @one_call()
    def load(cls, path: PathName, model: Model | PathName) -> Self:
        """Read a saved index.

        Args:
            path: The file that `save` wrote.
            model: The model that built it, or what `bertjax.load` takes.

        Returns:
            The index, with the similarity, length and prompts that it had, but for a query prompt that the model has.
        """
        path, index = as_path(path), cls.__new__(cls)
        index._seen = {}
        with SEARCH_INDEX.reading(path, index._seen) as (manifest, arrays):
            ids, texts = _as_ids(manifest["ids"]), as_texts(manifest["texts"], "texts")
            vectors = arrays["vectors"].reshape(len(texts), manifest["width"])
            if len(ids) != len(texts):
                raise ValueError("it has not one id for each text")
            query, document = (str(manifest["prompts"][role]) for role in ROLES)
            similarity, limit, next_id = manifest["similarity"], int(manifest["max_length"]), int(manifest["next_id"])
        own = BiEncoder(as_model(model), similarity)
        limit = min(limit, own.model.config.max_positions)
        index._encoder = BiEncoder(own.model, similarity, limit, (own.prompts["query"] or query, document))
        check_same_model(path, texts, vectors, index._encoder.documents)
        if (own.featurizer.max_length, own.prompts["document"]) != (limit, document):
            notice(f"{path} keeps the length of {limit} tokens and the document prompt {document!r} that built it")
        index._keep(ids, texts, vectors, next_id)
        return index

    def _keep(self, ids: Iterable[Id], texts: Iterable[str], vectors: np.ndarray, next_id: int) -> None:
        vectors.flags.writeable = False  # the devices hold a copy
        self._corpus = _Corpus(tuple(ids), tuple(texts), Scanner(vectors, self._encoder.model._runner.mesh), next_id)


class _Corpus(NamedTuple):
    """Replaced whole by each change, so that a search in another thread sees the old one or the new one."""

    ids: tuple[Id, ...]
    texts: tuple[str, ...]
    scanner: Scanner
    next_id: int

    def new_ids(self, given: list[Id] | None, count: int) -> list[Id]:
        ids: list[Id] = [*range(self.next_id, self.next_id + count)] if given is None else given
        if len(ids) != count:
            raise BertjaxError(f"there are {count} texts and {len(ids)} ids; give one id for each text")
        if twice := [name for name, times in Counter(map(str, (*self.ids, *ids))).items() if times > 1]:
            raise BertjaxError(f"two documents would have the id {some(twice)}; to replace one, remove it first")
        return ids


def _as_ids(values: Any) -> list[Id]:
    ids = as_list(values, "ids")
    for at, one in enumerate(ids):
        if not (is_unicode(one) if isinstance(one, str) else isinstance(one, Integral) and not isinstance(one, bool)):
            raise BertjaxError(f"ids[{at}] must be a string or a whole number, not {one!r:.60}")
    return [str(one) if isinstance(one, str) else int(one) for one in ids]
