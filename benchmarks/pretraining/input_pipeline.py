"""How fast one core builds masked pretraining batches from tokenized text, and how full their rows are."""

import argparse
import time

import numpy as np

from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start

VARIANTS = {"token": {}, "whole word": {"masking": "whole_word"}, "next sentence": {"next_sentence": True}}
STEPS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+", help="plain text files, or a prepared corpus")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--rows-per-read", type=int, default=1)
    options = parser.parse_args()
    base = {"task": "pretrain", "model": "base", "tokenizer.source": options.tokenizer, "data.train": options.text}
    base |= {"corpus.rows_per_read": options.rows_per_read}
    for length in 128, 512:
        for name, pretrain in VARIANTS.items():
            run = read_run_config(base, {"data.max_length": length, "pretrain": pretrain})
            batch_at = read_train_data(read_start(run)).stream(0, 32768 // length, STEPS, Grid())
            began = time.process_time()
            real = sum(np.count_nonzero(batch_at(step).sequence_ids) for step in range(STEPS))
            rate, share = real / (time.process_time() - began), real / STEPS / 32768
            print(f"length {length}, {name}: {rate / 1e6:.1f} M real tokens a second, {share:.1%} real")


if __name__ == "__main__":
    main()
