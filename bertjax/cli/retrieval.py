"""The `search` and `mine` verbs."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from typing import Any

import bertjax
from bertjax.base.errors import BertjaxError, about, some
from bertjax.base.files import staged
from bertjax.base.notices import notice, status
from bertjax.base.storage import as_path
from bertjax.cli.common import data_keys, flag, load_model, print_json, read_settings
from bertjax.core.data_config import DataConfig

_DEFAULT_CANDIDATES = 100


def add_search_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--queries", metavar="FILE", help="in any layout that the corpus may have, or TREC topics; - is standard input")
    add("--qrels", metavar="FILE", help="judgements to score the hits by, as BEIR or TREC writes them, or a table")
    add("--top-k", type=int, default=10, metavar="K", help="hits to give for each query (default: 10)")
    add("--candidates", type=int, metavar="N", help="hits that the reranker reads for each query (default: 100)")
    add("--metric", action="append", default=[], metavar="NAME@K", help="one more: ndcg, mrr, recall, precision or map")
    add("--ignore-identical-ids", action="store_true", help="never give a query the document with its own id")
    add("--run", dest="trec_run", metavar="FILE", help="also write the hits as a TREC run")
    add("--json", action="store_true", help="print one JSON object: the metrics, or with no --qrels the results")
    _add_corpus_arguments(command)


def add_mine_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("pairs", metavar="PAIRS", help="anchors and their positives, as task=embed reads them; with --qrels, queries")
    add("-o", "--output", metavar="OUT.jsonl", required=True, help="the file to write")
    add("--qrels", metavar="FILE", help="judgements that pair the queries in PAIRS with the corpus")
    add("--negatives", type=int, default=3, metavar="N", help="to find for each pair (default: 3)")
    add("--min-rank", type=int, default=1, metavar="R", help="the first rank to take, positives apart (default: 1)")
    add("--max-rank", type=int, default=100, metavar="R", help="the last (default: 100)")
    add("--margin", type=float, help="take only what scores more than this below the positive")
    _add_corpus_arguments(command)


def _add_corpus_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--corpus", metavar="FILE", help="documents: BEIR's or TREC's files, a table, or lines of text")
    add("--index", metavar="FILE", help="a saved index to search; --corpus adds to it")
    add("--save-index", metavar="FILE", help="keep the documents and their vectors, for --index")
    add("--rerank", metavar="MODEL", help="a cross-encoder, whose scores replace the similarities")
    add("--similarity", choices=("cosine", "dot"), help="by default the model's own, or else cosine")
    for name in "corpus-id", "corpus-text", "query-id", "query-text":
        add(f"--{name}", metavar="COLUMN", help="where that column has no usual name")


def search(options: Namespace) -> None:
    """Find each query's best documents in a corpus, and score them against judgements."""
    data = read_settings(options).data
    from bertjax.readers import collection
    from bertjax.retrieval import trec
    from bertjax.tasks import search_metrics as metrics

    _check_search(options)
    metric_names = tuple(dict.fromkeys([*metrics.USUAL, *options.metric]))
    depth = options.top_k
    if options.qrels:
        depth = max(depth, metrics.depth_for(metric_names))

    # Everything is read and checked before the corpus is embedded, which may take hours.
    queries = _read_queries(options.queries, options, data) if options.queries else {}
    qrels = collection.read_qrels([options.qrels], data) if options.qrels else {}
    corpus = _read_corpus(options, data)
    reranker, index = _load(options)
    document_ids = [*map(str, index.ids), *corpus]
    if qrels:
        collection.check_judged(qrels, list(queries), document_ids)
    if options.trec_run:
        _check_trec_ids([*queries, *document_ids])
    index = _add(index, corpus, options)

    if qrels and options.json and not options.trec_run:  # nothing would show the hits of the unjudged queries
        queries = {query: text for query, text in queries.items() if query in qrels}
    if reranker and options.candidates:
        if options.candidates < depth:
            notice(f"the metrics see only the {options.candidates} candidates of each query")
        depth = options.candidates
    hits_by_query = _hits(index, queries, depth, reranker, options)

    run = {query: {str(hit["id"]): hit["score"] for hit in hits} for query, hits in hits_by_query.items()}
    if options.trec_run:
        shown = {query: _first(scores, options.top_k) for query, scores in run.items()}
        _write(options.trec_run, trec.run_lines(shown))
    figures = metrics.evaluate(run, qrels, metric_names) if qrels else {}
    results = [{"id": query, "hits": hits[: options.top_k]} for query, hits in hits_by_query.items()]
    if options.json:
        print_json(figures or {"queries": len(results), "results": results})
        return
    for result in results:
        print_json(result)
    if figures:
        status(", ".join(f"{name} {round(value, 4)}" for name, value in figures.items()))


def mine(options: Namespace) -> None:
    """Give pairs hard negatives from a corpus, or else from each other's positives, ready for data.train."""
    data = read_settings(options).data
    from bertjax.readers import collection
    from bertjax.retrieval import mining

    rules = mining.Mining(options.negatives, options.min_rank, options.max_rank, options.margin)
    _check_needs(options, qrels=("corpus", "index"), query_id=("qrels",), query_text=("qrels",))
    _check_saved_index(options)
    if options.qrels:
        queries = _read_queries(options.pairs, options, data)
        qrels = collection.read_qrels([options.qrels], data)
    else:
        pairs = mining.read_pairs([options.pairs], data)
    corpus = _read_corpus(options, dataclasses.replace(data, text=None, text_pair=None))
    reranker, index = _load(options)
    if options.qrels:
        documents = dict(zip(map(str, index.ids), index.texts, strict=True)) | corpus
        collection.check_judged(qrels, list(queries), list(documents))
        pairs = collection.judged_pairs(queries, documents, qrels)
    if not pairs:
        raise BertjaxError(f"there are no pairs in {options.pairs}")
    if not (options.corpus or options.index):
        passages = dict.fromkeys(text for pair in pairs for text in pair[1:])
        corpus = {str(number): text for number, text in enumerate(passages)}
    index = _add(index, corpus, options)

    mined = list(mining.mine(index, pairs, rules, reranker))
    _write(options.output, (json.dumps(record, ensure_ascii=False) + "\n" for record in mined))
    # A pair is an anchor, a positive, and any negatives that it came with.
    new_counts = [len(record["negatives"]) - len(pair[2:]) for record, pair in zip(mined, pairs, strict=True)]
    short_pairs = sum(count < rules.negatives for count in new_counts)
    if short_pairs:
        notice(f"{short_pairs} pairs got fewer than {rules.negatives} negatives; raise --max-rank, or lower --margin")
    status(f"wrote {len(mined):,} pairs with {sum(new_counts):,} new negatives to {options.output}")


def _check_search(options: Namespace) -> None:
    from bertjax.retrieval.arguments import check_count

    if not (options.corpus or options.index) or not (options.queries or options.save_index):
        raise BertjaxError("give --corpus or --index, and --queries or --save-index; see `bertjax search --help`")
    check_count(options.top_k, "--top-k")
    if options.candidates is not None and options.candidates < options.top_k:
        raise BertjaxError(f"--candidates must be at least --top-k, which is {options.top_k}")
    _check_needs(options, candidates=("rerank",), metric=("qrels",), qrels=("queries",), trec_run=("queries",))
    _check_saved_index(options)


def _check_needs(options: Namespace, **needs: tuple[str, ...]) -> None:
    """Refuse an option that is given without any of those that it needs."""
    needs |= {"corpus_id": ("corpus",), "corpus_text": ("corpus",)}
    for name, others in needs.items():
        if getattr(options, name) and not any(getattr(options, other) for other in others):
            given = flag(name.removeprefix("trec_"))
            raise BertjaxError(f"{given} needs {' or '.join(map(flag, others))}")


def _check_trec_ids(ids: Iterable[str]) -> None:
    spaced = [name for name in ids if name.split() != [name]]
    if spaced:
        raise BertjaxError(f"a TREC run cannot hold ids with spaces, such as {some(spaced)}")


def _check_saved_index(options: Namespace) -> None:
    """Refuse a file that could not be replaced now, before the corpus is embedded."""
    from bertjax.retrieval.index_file import SEARCH_INDEX

    if options.save_index:
        SEARCH_INDEX.check_replaceable(as_path(options.save_index))


def _read_queries(file: str, options: Namespace, data: DataConfig) -> dict[str, str]:
    from bertjax.readers.collection import read_queries

    if options.query_text:
        data = dataclasses.replace(data, text=options.query_text, text_pair=None)
    return read_queries([file], data, options.query_id)


def _read_corpus(options: Namespace, data: DataConfig) -> dict[str, str]:
    from bertjax.readers.collection import read_corpus

    if not options.corpus:
        return {}
    data = dataclasses.replace(data, text=options.corpus_text or data.text)
    return read_corpus([options.corpus], data, options.corpus_id)


def _load(options: Namespace) -> tuple["bertjax.Model | None", "bertjax.SearchIndex"]:
    """Return the reranker, which takes the `compute` keys alone, and the index without the corpus."""
    model = load_model(options, data_keys(options) - {"data.pack"})
    reranker = None
    if options.rerank:
        from bertjax.retrieval.encoder import as_reranker

        keys = {key: value for key, value in options.overrides.items() if key.startswith("compute.")}
        with about(options.rerank):
            reranker = as_reranker(bertjax.load(options.rerank, keys))
    if not options.index:
        return reranker, bertjax.SearchIndex(model, similarity=options.similarity)
    index = bertjax.SearchIndex.load(options.index, model)
    if options.similarity not in (None, index.similarity):
        raise BertjaxError(f"{options.index} was built for --similarity {index.similarity}; build it again for another")
    return reranker, index


def _add(index: "bertjax.SearchIndex", corpus: Mapping[str, str], options: Namespace) -> "bertjax.SearchIndex":
    """Return the index with the corpus added, and save it if that was asked for."""
    from bertjax.retrieval.index_file import IndexChanged

    index.add(corpus.values(), list(corpus))
    if not options.save_index:
        return index
    try:
        index.save(options.save_index)
    except IndexChanged:
        status(f"another program has saved {options.save_index} meanwhile; adding to what it saved")
        return _add(bertjax.SearchIndex.load(options.index, index.model), corpus, options)
    status(f"saved {len(index):,} documents in {options.save_index}")
    return index


def _hits(
    index: "bertjax.SearchIndex",
    queries: Mapping[str, str],
    depth: int,
    reranker: "bertjax.Model | None",
    options: Namespace,
) -> dict[str, list[dict[str, Any]]]:
    """Return each query's best `depth` documents, as ids and scores."""
    skips_own_id = options.ignore_identical_ids
    wanted = depth + 1 if skips_own_id else depth
    candidates = options.candidates or _DEFAULT_CANDIDATES
    rankings = index.search(list(queries.values()), wanted, rerank=reranker, candidates=candidates)
    hits_by_query = {}
    for query, hits in zip(queries, rankings, strict=True):
        if skips_own_id:
            hits = [hit for hit in hits if str(hit["id"]) != query]
        hits_by_query[query] = [{"id": hit["id"], "score": hit["score"]} for hit in hits[:depth]]
    return hits_by_query


def _first(scores: Mapping[str, float], count: int) -> dict[str, float]:
    return dict(list(scores.items())[:count])


def _write(name: str, lines: Iterable[str]) -> None:
    with staged(as_path(name)) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
