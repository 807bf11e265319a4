"""`bertjax prepare` beside the bare tokenizer, on a text repeated to each size; then reading what it wrote."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers

_READ = """
import sys, time
from bertjax.training.datasets import read_train_data
from bertjax.training.start import read_start
from bertjax.core.run_config import read_run_config
from bertjax.core.task import Grid

run = read_run_config({"task": "pretrain", "model": "base", "data.train": sys.argv[1], "data.max_length": 128})
for first in 0, 10**9:
    began = time.perf_counter()
    batch_at = read_train_data(read_start(run)).stream(0, 256, 10**10, Grid())
    batch_at(first)
    print(f"  first batch at step {first:,}: {time.perf_counter() - began:.2f} s")
for step in range(300):
    batch_at(step)
"""


def measure(*arguments: object) -> tuple[float, float, float]:
    """A Python process's seconds, CPU seconds and peak MB."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {process.args}")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def bare(text: str, copies: int, tokenizer: Path) -> tuple[float, float]:
    """Seconds and CPU seconds for lines that are in memory already, with the results thrown away."""
    encode, lines = tokenizers.Tokenizer.from_file(str(tokenizer)).encode_batch_fast, text.splitlines()
    lines = [line for line in lines if line.strip()]
    began, cpu = time.perf_counter(), time.process_time()
    for _ in range(copies):
        for first in range(0, len(lines), 4096):
            encode(lines[first : first + 4096], add_special_tokens=False)
    return time.perf_counter() - began, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="+", help="plain text files")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--no-bare", action="store_true", help="leave out the bare tokenizer")
    options = parser.parse_args()
    content = b"".join(path.read_bytes() for path in options.text)
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            file, folder, copies = (
                Path(scratch, "text.txt"),
                Path(scratch, "out"),
                -(-megabytes * 10**6 // len(content)),
            )
            with file.open("wb") as out:
                out.writelines([content] * copies)
            size = file.stat().st_size / 1e6
            wall, cpu, peak = measure("-m", "bertjax", "prepare", file, "-o", folder, "--tokenizer", options.tokenizer)
            print(f"{size:.0f} MB: {wall:.1f} s ({size / wall:.2f} MB/s), {cpu:.1f} CPU s, {peak:.0f} MB at peak")
            if not options.no_bare:
                least, least_cpu = bare(content.decode(), copies, folder / "tokenizer.json")
                print(f"  bare: {least:.1f} s, {least_cpu:.1f} CPU s; prepare has {least / wall:.0%} of its rate")
            sys.stdout.flush()
            print(f"  reading 300 batches: {measure('-c', _READ, folder)[2]:.0f} MB at peak", flush=True)


if __name__ == "__main__":
    main()
