"""FaqIndex on the fixed few-shot splits of BANKING77 and CLINC150, untuned or tuned.

DATA has `banking77/fewshot/{train_5,train_10,valid,test}` and `clinc150/fewshot/train_{5,10}`, each with `seq.in`
and `label`, from https://github.com/jianguoz/Few-Shot-Intent-Detection; `banking77/train.csv`; and
`clinc150/data_full.json` from https://github.com/clinc/oos-eval.

The index gets no out-of-scope examples. `answered` is the share of the questions in scope that reach its threshold, and
`turned_away` that of CLINC150's others that do not. `validation_accuracy` is the index's own estimate of `accuracy`.
"""

import argparse
import json
import random
import time
from pathlib import Path

import bertjax
from bertjax.core.data_config import DataConfig
from bertjax.core.task import Record
from bertjax.readers.records import read_records
from bertjax.retrieval.faq.answering import answer

SPLITS = tuple(f"{name}/fewshot/train_{shots}" for name in ("banking77", "clinc150") for shots in (5, 10))


def read(path: Path) -> list[Record]:
    return list(read_records([str(path)], DataConfig(), labelled=True))


def questions(data: Path, split: str, part: str) -> list[Record]:
    """`part` is train, val or test."""
    if split.startswith("banking77"):
        return read(data / "banking77" / {"train": "train.csv", "val": "fewshot/valid", "test": "fewshot/test"}[part])
    parts = json.loads((data / "clinc150/data_full.json").read_text(encoding="utf-8"))
    return [Record(text, label, "") for text, label in parts[part] + parts[f"oos_{part}"]]


def unlabelled(data: Path, split: str) -> list[str]:
    """The full training set's texts, but for any that are scored."""
    scored = {record.text.strip().lower() for part in ("val", "test") for record in questions(data, split, part)}
    return [record.text for record in questions(data, split, "train") if record.text.strip().lower() not in scored]


def with_some_labels(support: list[Record], asked: list[Record], count: int) -> tuple[list[Record], list[Record]]:
    """A smaller FAQ. The other labels' questions go too, so the same ones are out of scope."""
    labels = sorted({record.label for record in support})
    dropped = set(random.Random(0).sample(labels, len(labels) - count))
    return [one for one in support if one.label not in dropped], [one for one in asked if one.label not in dropped]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--tune", metavar="FOLDER", type=Path, help="tune first, unless the model is there already")
    parser.add_argument("--self-train", action="store_true", help="tune on the training set's other texts too")
    parser.add_argument("--split", choices=SPLITS, action="append")
    parser.add_argument("--labels", type=int, help="keep only so many labels, drawn at random")
    parser.add_argument("--on", choices=["val", "test"], default="val", help="choose on val; score test once")
    options = parser.parse_args()
    for split in options.split or SPLITS:
        support, compute = read(options.data / split), {"compute.dtype": options.dtype}
        asked = questions(options.data, split, options.on)
        if options.labels:
            support, asked = with_some_labels(support, asked, options.labels)
        name = f"{split}_{options.labels}_labels" if options.labels else split
        source, times = options.tune / name if options.tune else options.model, {}
        if options.tune and not Path(source).exists():
            began, model = time.process_time(), bertjax.load(options.model, compute)
            index = bertjax.FaqIndex(model, [one.text for one in support], [one.label for one in support])
            index.tune(unlabelled=unlabelled(options.data, split) if options.self_train else ()).model.save(source)
            times = {"cpu_seconds": time.process_time() - began}
        _, figures = answer(bertjax.load(source, compute), support, asked, method=options.method)
        print(json.dumps({"split": name, **figures, **times}), flush=True)


if __name__ == "__main__":
    main()
