"""Speed and peak memory of the readers, on a file in each layout and on one ten times as long.

python benchmarks/data/readers.py
"""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bertjax.core.data_config import DataConfig
from bertjax.readers.records import read_records

ROWS = 50_000
NAMES = "a.txt", "a.csv", "a.tsv", "a.jsonl", "a.jsonl.gz", "a.json", "a.parquet"


def write(path: Path, count: int) -> None:
    rows = [{"text": f"Text {at}, " + "which goes on for a while " * 7, "label": at % 7} for at in range(count)]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([rows[0], *(row.values() for row in rows)])
        elif path.suffix == ".json":
            file.write(json.dumps(rows))
        else:
            file.writelines((row["text"] if path.suffix == ".txt" else json.dumps(row)) + "\n" for row in rows)


def read(path: str) -> None:
    start = time.process_time()
    count = sum(1 for _ in read_records([path], DataConfig(), labelled=False))
    rate = count / (time.process_time() - start)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"{Path(path).name:12}{count:9,} records{rate:10,.0f} a CPU second{int(peak) >> 10:5} MiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            for count in ROWS, 10 * ROWS:
                write(Path(folder, name), count)
                subprocess.run([sys.executable, __file__, str(Path(folder, name))], check=True)


if __name__ == "__main__":
    read(sys.argv[1]) if sys.argv[1:] else main()
