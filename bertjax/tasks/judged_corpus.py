"""Searching a corpus with weights that are still being trained."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from bertjax.core import prompts
from bertjax.core.data_config import DataConfig, Inputs
from bertjax.core.task import Dataset, Featurizer, Readout, Record
from bertjax.data.ragged import digest
from bertjax.data.sequences import Sequences, report_truncation
from bertjax.parallel.mesh import make_mesh
from bertjax.parallel.top_k import Scanner
from bertjax.readers import collection
from bertjax.tasks import search_metrics


@dataclass(frozen=True)
class JudgedCorpus:
    """Tokenized once, for every evaluation of a run."""

    queries: Sequences
    documents: Sequences
    qrels: collection.Qrels
    names: Sequence[str]

    @classmethod
    def read(
        cls, files: Inputs, data: DataConfig, featurizer: Featurizer, best_by: str | None, only: Collection[str] | None
    ) -> Self:
        """The queries that these files judge, or `only` those of them with these texts."""
        qrels, queries = collection.read_qrels(files, data), collection.read_queries(data.queries, data)
        queries = {name: text for name, text in queries.items() if name in qrels and (only is None or text in only)}
        sides = queries, collection.read_corpus(data.corpus, data)
        asked, documents = (
            Sequences.encode([Record(text, name, "") for name, text in side.items()], featurizer, prompts=[prompt])
            for side, prompt in zip(sides, prompts.for_pairs(featurizer.pooling), strict=True)
        )
        report_truncation(documents.truncated, "documents", featurizer)
        more = [best_by] if best_by and best_by.partition("@")[0] in search_metrics.MEASURES else []
        names = tuple(dict.fromkeys([*search_metrics.USUAL, *more]))
        search_metrics.depth_for(names)  # a wrong name fails before the training
        return cls(asked, documents, qrels, names)

    def fingerprint(self) -> str:
        grades = np.frombuffer(repr(self.qrels).encode(), np.uint8)
        return digest(self.queries.token_ids, self.documents.token_ids, self.documents.lengths, grades)

    def evaluate(self, predict: Callable[[Dataset], Readout]) -> dict[str, float]:
        """All hosts embed together, and each then searches on its own devices."""
        queries = predict(self.queries)["vectors"]
        documents = predict(self.documents)["vectors"]
        found = Scanner(documents, make_mesh(jax.local_devices())).top_k(queries, search_metrics.depth_for(self.names))
        run = {
            query.label: {self.documents.records[at].label: score for score, at in zip(scores, places, strict=True)}
            for query, scores, places in zip(self.queries.records, *(x.tolist() for x in found), strict=True)
        }
        return search_metrics.evaluate(run, self.qrels, self.names)
