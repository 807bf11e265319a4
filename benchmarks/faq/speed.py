"""How long FaqIndex takes to build at several sizes, and to answer one question once it is warm."""

import argparse
import time

import numpy as np

import bertjax
from bertjax.core.data_config import DataConfig
from bertjax.readers.records import read_records

QUERIES = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", help="a labelled file to draw examples from, such as BANKING77's train.csv")
    parser.add_argument("queries", help="a file of other questions")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2500, 5000, 10000])
    options = parser.parse_args()
    rng, model = np.random.default_rng(0), bertjax.load(options.model)
    examples = list(read_records([options.examples], DataConfig(), labelled=True))
    texts, labels, _ = zip(*(examples[index] for index in rng.permutation(len(examples))), strict=True)
    queries = rng.choice([one.text for one in read_records([options.queries], DataConfig(), labelled=False)], QUERIES)
    for size in options.sizes:
        began = time.perf_counter()
        index = bertjax.FaqIndex(model, texts[:size], labels[:size])
        embedded = time.perf_counter()
        method = index.method  # the first use chooses and fits it
        print(
            f"{len(index)} examples: {embedded - began:.1f} s to embed, {time.perf_counter() - embedded:.1f} s to fit"
        )
    for _ in "cold", "warm":
        times = []
        for query in queries:
            began = time.perf_counter()
            index.query([query])
            times.append(1000 * (time.perf_counter() - began))
    print(
        f"a warm query ({method}): median {np.median(times):.1f} ms, 95th percentile {np.quantile(times, 0.95):.1f} ms"
    )


if __name__ == "__main__":
    main()
