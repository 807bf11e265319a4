"""Accuracy and warm speed of classifiers, from Python strings to labels."""

import argparse
import json
import time

import bertjax
from bertjax.core.data_config import DataConfig
from bertjax.readers.records import read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    texts, labels, _ = zip(*read_records([options.file], DataConfig(), labelled=True), strict=True)
    for name in options.models:
        model, seconds = bertjax.load(name), []
        for _ in range(3):  # the first run compiles
            began = time.perf_counter()
            answers = model.predict(texts)
            seconds.append(time.perf_counter() - began)
        accuracy = sum(answer["label"] == label for answer, label in zip(answers, labels, strict=True)) / len(texts)
        print(json.dumps({"model": name, "accuracy": accuracy, "texts_per_second": len(texts) / min(seconds)}))


if __name__ == "__main__":
    main()
