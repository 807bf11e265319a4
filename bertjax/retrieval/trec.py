"""A run in TREC's layout."""

from collections.abc import Iterator

from bertjax.tasks.search_metrics import Run


def run_lines(run: Run) -> Iterator[str]:
    """Yield a line for each hit. A query's hits must be in order. Nine digits keep float32 scores apart."""
    for query, scores in run.items():
        for rank, (document, score) in enumerate(scores.items(), 1):
            yield f"{query} Q0 {document} {rank} {score:.9g} bertjax\n"
