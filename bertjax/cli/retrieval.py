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
from bertjax.cli.verbs import data_keys, load_model, print_json, read_settings
from bertjax.core.data_config import DataConfig


def add_arguments(search: ArgumentParser, mine: ArgumentParser) -> None:
    add = search.add_argument
    add("--queries", metavar="FILE", help="in any layout that the corpus may have, or TREC topics; - is standard input")
    add("--qrels", metavar="FILE", help="judgements to score the hits by, as BEIR or TREC writes them, or a table")
    add("--top-k", type=int, default=10, metavar="K", help="hits to give for each query (default: 10)")
    add("--candidates", type=int, metavar="N", help="hits that the reranker reads for each query (default: 100)")
    add("--metric", action="append", default=[], metavar="NAME@K", help="one more: ndcg, mrr, recall, precision or map")
    add("--ignore-identical-ids", action="store_true", help="never give a query the document with its own id")
    add("--run", dest="trec_run", metavar="FILE", help="also write the hits as a TREC run")
    add("--json", action="store_true", help="print one JSON object: the metrics, or with no --qrels the results")
    add = mine.add_argument
    add("pairs", metavar="PAIRS", help="anchors and their positives, as task=embed reads them; with --qrels, queries")
    add("-o", "--output", metavar="OUT.jsonl", required=True, help="the file to write")
    add("--qrels", metavar="FILE", help="judgements that pair the queries in PAIRS with the corpus")
    add("--negatives", type=int, default=3, metavar="N", help="to find for each pair (default: 3)")
    add("--min-rank", type=int, default=1, metavar="R", help="the first rank to take, positives apart (default: 1)")
    add("--max-rank", type=int, default=100, metavar="R", help="the last (default: 100)")
    add("--margin", type=float, help="take only what scores more than this below the positive")
    for add in search.add_argument, mine.add_argument:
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
    names = tuple(dict.fromkeys([*metrics.USUAL, *options.metric]))
    depth = max(options.top_k, metrics.depth_for(names) if options.qrels else 0)
    queries = _read_queries(options.queries, options, data) if options.queries else {}
    qrels = collection.read_qrels([options.qrels], data) if options.qrels else {}
    corpus = _read_corpus(options, data)
    judge, index = _load(options)
    ids = [*map(str, index.ids), *corpus]
    if qrels:
        collection.check_judged(qrels, list(queries), ids)
    if options.trec_run and (spaced := [name for name in (*queries, *ids) if name.split() != [name]]):
        raise BertjaxError(f"a TREC run cannot hold ids with spaces, such as {some(spaced)}")
    index = _add(index, corpus, options)
    if qrels and options.json and not options.trec_run:  # nothing would show the others' hits
        queries = {name: text for name, text in queries.items() if name in qrels}
    if judge and options.candidates:
        if options.candidates < depth:
            notice(f"the metrics see only the {options.candidates} candidates of each query")
        depth = options.candidates
    found = _hits(index, queries, depth, judge, options)
    run = {query: {str(hit["id"]): hit["score"] for hit in hits} for query, hits in found.items()}
    if options.trec_run:
        _write(options.trec_run, trec.run_lines({query: _first(run[query], options.top_k) for query in run}))
    figures = metrics.evaluate(run, qrels, names) if qrels else {}
    results = [{"id": query, "hits": hits[: options.top_k]} for query, hits in found.items()]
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

    how = mining.Mining(options.negatives, options.min_rank, options.max_rank, options.margin)
    _check_needs(options, qrels=("corpus", "index"), query_id=("qrels",), query_text=("qrels",))
    _check_saved_index(options)
    if options.qrels:
        queries, qrels = _read_queries(options.pairs, options, data), collection.read_qrels([options.qrels], data)
    else:
        pairs = mining.read_pairs([options.pairs], data)
    corpus = _read_corpus(options, dataclasses.replace(data, text=None, text_pair=None))
    judge, index = _load(options)
    if options.qrels:
        documents = dict(zip(map(str, index.ids), index.texts, strict=True)) | corpus
        collection.check_judged(qrels, list(queries), list(documents))
        pairs = collection.judged_pairs(queries, documents, qrels)
    if not pairs:
        raise BertjaxError(f"there are no pairs in {options.pairs}")
    if not (options.corpus or options.index):
        corpus = {str(at): text for at, text in enumerate(dict.fromkeys(text for pair in pairs for text in pair[1:]))}
    index = _add(index, corpus, options)
    mined = list(mining.mine(index, pairs, how, judge))
    _write(options.output, (json.dumps(record, ensure_ascii=False) + "\n" for record in mined))
    counts = [len(record["negatives"]) - len(pair[2:]) for record, pair in zip(mined, pairs, strict=True)]
    if short := sum(count < how.negatives for count in counts):
        notice(f"{short} pairs got fewer than {how.negatives} negatives; raise --max-rank, or lower --margin")
    status(f"wrote {len(mined):,} pairs with {sum(counts):,} new negatives to {options.output}")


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
    for name, others in (needs | {"corpus_id": ("corpus",), "corpus_text": ("corpus",)}).items():
        if getattr(options, name) and not any(getattr(options, other) for other in others):
            flag = name.removeprefix("trec_").replace("_", "-")
            raise BertjaxError(f"--{flag} needs --{' or --'.join(others)}")


def _check_saved_index(options: Namespace) -> None:
    """Before the corpus is embedded, which may take hours."""
    from bertjax.retrieval.index_file import SEARCH_INDEX

    if options.save_index:
        SEARCH_INDEX.check_replaceable(as_path(options.save_index))


def _read_queries(file: str, options: Namespace, data: DataConfig) -> dict[str, str]:
    from bertjax.readers.collection import read_queries

    keys = dataclasses.replace(data, text=options.query_text, text_pair=None) if options.query_text else data
    return read_queries([file], keys, options.query_id)


def _read_corpus(options: Namespace, data: DataConfig) -> dict[str, str]:
    from bertjax.readers.collection import read_corpus

    keys = dataclasses.replace(data, text=options.corpus_text or data.text)
    return read_corpus([options.corpus], keys, options.corpus_id) if options.corpus else {}


def _load(options: Namespace) -> tuple["bertjax.Model | None", "bertjax.SearchIndex"]:
    """The reranker, which takes the `compute` keys alone, and the index as it is before the corpus is added."""
    model, judge = load_model(options, data_keys(options) - {"data.pack"}), None
    if options.rerank:
        from bertjax.retrieval.encoder import as_reranker

        keys = {key: value for key, value in options.overrides.items() if key.startswith("compute.")}
        with about(options.rerank):
            judge = as_reranker(bertjax.load(options.rerank, keys))
    if not options.index:
        return judge, bertjax.SearchIndex(model, similarity=options.similarity)
    index = bertjax.SearchIndex.load(options.index, model)
    if options.similarity not in (None, built := index.similarity):
        raise BertjaxError(f"{options.index} was built for --similarity {built}; build it again for another")
    return judge, index


def _add(index: "bertjax.SearchIndex", corpus: Mapping[str, str], options: Namespace) -> "bertjax.SearchIndex":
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
    judge: "bertjax.Model | None",
    options: Namespace,
) -> dict[str, list[dict[str, Any]]]:
    ignores = options.ignore_identical_ids
    reranker, candidates = judge, options.candidates or 100
    found = index.search(list(queries.values()), depth + ignores, rerank=reranker, candidates=candidates)
    return {
        query: [{"id": hit["id"], "score": hit["score"]} for hit in hits if not ignores or str(hit["id"]) != query][
            :depth
        ]
        for query, hits in zip(queries, found, strict=True)
    }


def _first(scores: Mapping[str, float], count: int) -> dict[str, float]:
    return dict(list(scores.items())[:count])


def _write(name: str, lines: Iterable[str]) -> None:
    with staged(as_path(name)) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
