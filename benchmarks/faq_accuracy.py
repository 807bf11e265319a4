"""FaqIndex on the fixed few-shot splits of BANKING77 and CLINC150, untuned or tuned.

DATA has `banking77/fewshot/{train_5,train_10,test}` and `clinc150/fewshot/train_10`, each with `seq.in` and `label`,
from https://github.com/jianguoz/Few-Shot-Intent-Detection, and `clinc150/data_full.json` from
https://github.com/clinc/oos-eval.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import bertjax
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.data.records import read_records
from bertjax.faq.answering import answer

SPLITS = ("banking77/fewshot/train_5", "banking77/fewshot/train_10", "clinc150/fewshot/train_10")


def read(folder: Path) -> list[Record]:
    return list(read_records([str(folder)], DataConfig(), labelled=True))


def test_set(data: Path, split: str) -> list[Record]:
    if split.startswith("banking77"):
        return read(data / "banking77/fewshot/test")
    parts = json.loads((data / "clinc150/data_full.json").read_text(encoding="utf-8"))
    return [Record(text, label, "") for text, label in parts["test"] + parts["oos_test"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--tune", metavar="CONFIG.toml", help="first tune the model on each support set")
    parser.add_argument("--split", choices=SPLITS, action="append")
    options = parser.parse_args()
    for split in options.split or SPLITS:
        began, cpu_began = time.perf_counter(), time.process_time()
        with tempfile.TemporaryDirectory() as output:
            keys = {"model": options.model, "output": output, "data.train": options.data / split, "data.eval": []}
            model = bertjax.train(options.tune, keys) if options.tune else bertjax.load(options.model)
        times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_began}
        _, figures = answer(model, read(options.data / split), test_set(options.data, split), method=options.method)
        print(json.dumps({"split": split, **figures, **(times if options.tune else {})}), flush=True)


if __name__ == "__main__":
    main()
