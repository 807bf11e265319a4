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
from bertjax.core import prompts
from bertjax.inference.model import Model, data_with_limit
from bertjax.inference.predictor import Predictor
from bertjax.parallel.top_k import Scanner, best
from bertjax.readers.decoding import is_unicode
from bertjax.retrieval import encoder
from bertjax.retrieval.arguments import as_list, as_texts, check_count
from bertjax.retrieval.index_file import SEARCH_INDEX, Seen, one_save_at_a_time
from bertjax.retrieval.vectors import check_same_model
from bertjax.tasks.output import Output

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
        model = encoder.as_model(model)
        self._configure(model, similarity, max_length, *prompts.for_pairs(model.pooling))
        self._keep([], [], self.embed_documents([]), next_id=0)
        self._seen: Seen = {}
        self.add(texts, ids)

    def __len__(self) -> int:
        return len(self._corpus.ids)

    @property
    def model(self) -> Model:
        """The model that embeds the texts, which `load` will need."""
        return self._model

    @property
    def similarity(self) -> str:
        """How a query and a document are scored: "cosine" or "dot"."""
        return self._similarity

    @property
    def ids(self) -> tuple[Id, ...]:
        """The documents' ids, in the order in which they were added."""
        return self._corpus.ids

    @property
    def texts(self) -> tuple[str, ...]:
        """The documents, one for each of `ids`."""
        return self._corpus.texts

    @property
    def vectors(self) -> np.ndarray:
        """A read-only float32 row for each of `ids`. Its inner product with one of `embed_queries` is the score."""
        return self._corpus.scanner.vectors

    @one_call()
    def embed_queries(self, queries: str | Iterable[str]) -> np.ndarray:
        """Return the vectors that `search` looks for, to use with another library's index."""
        return self._embed("query", as_texts(queries, "queries"))

    @one_call()
    def embed_documents(self, texts: str | Iterable[str]) -> np.ndarray:
        """Return the vectors that `add` would keep for these documents, without adding them."""
        return self._embed("document", as_texts(texts, "texts"))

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
        queries = as_texts(queries, "queries")
        corpus = self._corpus
        if rerank is None:
            scores, positions = corpus.scanner.top_k(self._embed("query", queries), int(top_k))
        else:
            reranker = encoder.as_reranker(rerank)
            _, positions = corpus.scanner.top_k(self._embed("query", queries), int(max(top_k, candidates)))
            documents = [[corpus.texts[position] for position in row] for row in positions]
            rescored = encoder.rerank_scores(reranker, queries, documents)
            scores, order = best(np.reshape(rescored, positions.shape), top_k)
            positions = np.take_along_axis(positions, order, 1)
        return list(map(corpus.hits, scores.tolist(), positions.tolist()))

    @one_call()
    def add(self, texts: str | Iterable[str], ids: Id | Iterable[Id] | None = None) -> None:
        """Add documents. Only they are embedded.

        Args:
            texts: One document or several.
            ids: New ones. By default they count on from the highest number that was ever an id here.
        """
        texts = as_texts(texts, "texts")
        given = None if ids is None else _as_ids(ids)
        self._corpus.new_ids(given, len(texts))  # so that a bad id is refused before the long part
        vectors = self._embed("document", texts)
        with _CHANGING:
            old = self._corpus
            new_ids = old.new_ids(given, len(texts))
            numbers = [int(name) for name in map(str, new_ids) if name.isdecimal() and len(name) < 19]
            next_id = max(old.next_id, max(numbers, default=-1) + 1)
            if old.ids:
                vectors = np.vstack([old.scanner.vectors, vectors])
            self._keep([*old.ids, *new_ids], [*old.texts, *texts], vectors, next_id)

    def remove(self, ids: Id | Iterable[Id]) -> None:
        """Drop documents. The others keep their ids.

        Args:
            ids: One id or several, which the index must have.
        """
        unwanted = set(map(str, _as_ids(ids)))
        with _CHANGING:
            old = self._corpus
            absent = sorted(unwanted.difference(map(str, old.ids)))
            if absent:
                raise BertjaxError(f"the index has no {some(absent)}, so nothing was removed")
            is_kept = np.array([str(name) not in unwanted for name in old.ids], bool)
            remaining = itertools.compress(old.ids, is_kept)
            self._keep(remaining, itertools.compress(old.texts, is_kept), old.scanner.vectors[is_kept], old.next_id)

    @one_save_at_a_time()
    def save(self, path: PathName) -> None:
        """Write the documents and their vectors, but not the model.

        Args:
            path: The file, which appears whole or not at all. Only an earlier search index is ever replaced, and
                not if another program has saved it since this index read or wrote it.
        """
        corpus = self._corpus
        manifest = {
            "version": SEARCH_INDEX.version,
            "similarity": self._similarity,
            "max_length": self._model.featurizer(self._data).max_length,
            "prompts": self._prompts,
            "width": self._model.embedding_size,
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
        path = as_path(path)
        index = cls.__new__(cls)
        index._seen = {}
        with SEARCH_INDEX.reading(path, index._seen) as (manifest, arrays):
            ids = _as_ids(manifest["ids"])
            texts = as_texts(manifest["texts"], "texts")
            vectors = arrays["vectors"].reshape(len(texts), manifest["width"])
            if len(ids) != len(texts):
                raise ValueError("it has not one id for each text")
            query_prompt = str(manifest["prompts"]["query"])
            document_prompt = str(manifest["prompts"]["document"])
            similarity = manifest["similarity"]
            limit = int(manifest["max_length"])
            next_id = int(manifest["next_id"])
        model = encoder.as_model(model)
        models_query_prompt, models_document_prompt = prompts.for_pairs(model.pooling)
        limit = min(limit, model.config.max_positions)
        index._configure(model, similarity, limit, models_query_prompt or query_prompt, document_prompt)
        check_same_model(path, texts, vectors, index.embed_documents)
        if limit != model.featurizer().max_length or document_prompt != models_document_prompt:
            kept = f"the length of {limit} tokens and the document prompt {document_prompt!r}"
            notice(f"{path} keeps {kept} that built it")
        index._keep(ids, texts, vectors, next_id)
        return index

    def _configure(
        self, model: Model, similarity: str | None, max_length: int | None, query_prompt: str, document_prompt: str
    ) -> None:
        self._model = model
        self._similarity = encoder.choose_similarity(model.pooling, similarity)
        encoder.report_unused_prompts(model.pooling, query_prompt, document_prompt)
        self._prompts = {"query": query_prompt, "document": document_prompt}
        self._data = data_with_limit(max_length)

    def _embedder(self, role: str) -> Predictor:
        return self._model.predictor(Output.embedding(self._model.params, self._prompts[role]), self._data)

    def _embed(self, role: str, texts: list[str]) -> np.ndarray:
        return encoder.search_vectors(self._embedder(role), texts, self._model.embedding_size, self._similarity)

    def _keep(self, ids: Iterable[Id], texts: Iterable[str], vectors: np.ndarray, next_id: int) -> None:
        vectors.flags.writeable = False  # the devices hold a copy
        scanner = Scanner(vectors, self._embedder("document").mesh)
        self._corpus = _Corpus(tuple(ids), tuple(texts), scanner, next_id)


class _Corpus(NamedTuple):
    """The documents. Each change replaces it whole, so a search in another thread sees the old one or the new one."""

    ids: tuple[Id, ...]
    texts: tuple[str, ...]
    scanner: Scanner
    next_id: int

    def new_ids(self, given: list[Id] | None, count: int) -> list[Id]:
        """Return the ids of `count` more documents: those given, once they are checked, or else the next numbers."""
        ids = given
        if ids is None:
            ids = [*range(self.next_id, self.next_id + count)]
        if len(ids) != count:
            raise BertjaxError(f"there are {count} texts and {len(ids)} ids; give one id for each text")
        uses = Counter(map(str, (*self.ids, *ids)))
        repeated = [name for name, times in uses.items() if times > 1]
        if repeated:
            raise BertjaxError(f"two documents would have the id {some(repeated)}; to replace one, remove it first")
        return ids

    def hits(self, scores: list[float], positions: list[int]) -> list[Hit]:
        """Return one query's hits, for the documents at these positions."""
        return [
            {"id": self.ids[position], "score": score, "text": self.texts[position]}
            for score, position in zip(scores, positions, strict=True)
        ]


def _as_ids(values: Any) -> list[Id]:
    ids: list[Id] = []
    for position, value in enumerate(as_list(values, "ids")):
        if isinstance(value, str) and is_unicode(value):
            ids.append(str(value))
        elif isinstance(value, Integral) and not isinstance(value, bool):
            ids.append(int(value))
        else:
            raise BertjaxError(f"ids[{position}] must be a string or a whole number, not {value!r:.60}")
    return ids
