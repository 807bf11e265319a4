"""The share of real tokens in fine-tuning batches, and their shapes, as long texts join the data."""

import argparse
import dataclasses
import time
from collections import Counter

import numpy as np

from bertjax.base.notices import quiet
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from bertjax.data.sequences import Sequences
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start

LONG_TEXTS = [], [128], [300], [512], [200, 300, 512], [512] * 20


def with_long_texts(data: Sequences, lengths: list[int]) -> Sequences:
    tokens = np.ones(sum(lengths), np.int32)
    parts = (data.token_ids, tokens), (data.type_ids, tokens), (data.lengths, np.array(lengths, int))
    return dataclasses.replace(Sequences(*map(np.concatenate, parts)), packed=data.packed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--task", default="classify")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="for its tokenizer")
    parser.add_argument("--every", type=int, default=1, help="use every so-manyth of the file's sequences")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--length-multiple", type=int, default=128, help="128 as on a TPU, or 1 as elsewhere")
    options = parser.parse_args()
    run = {"task": options.task, "model": options.model, "data.train": options.file, "data.max_length": 512}
    with quiet():
        data = read_train_data(read_start(read_run_config(run)))
    data = data.take(np.arange(0, len(data), options.every))
    for lengths in LONG_TEXTS:
        mixed, began = with_long_texts(data, lengths), time.process_time()
        steps = mixed.steps_in(3, options.batch_size)
        batch_at = mixed.stream(0, options.batch_size, steps, Grid(options.devices, options.length_multiple))
        seconds, ids = time.process_time() - began, [batch_at(step).sequence_ids for step in range(steps)]
        share = sum(map(np.count_nonzero, ids)) / sum(one.size for one in ids)
        shapes = dict(Counter(one.shape for one in ids).most_common())
        print(f"long texts {dict(Counter(lengths))}: {share:.1%} real in {shapes}, chosen in {seconds:.2f} s")


if __name__ == "__main__":
    main()
