"""bertjax beside PyTorch on a CPU: one epoch of all-MiniLM-L6-v2 on BANKING77, and embedding its texts.

Each figure is a whole process, with an empty compilation cache and the model already downloaded.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HERE = Path(__file__).parent

# Each prints how long the call alone took, which for bertjax includes compiling.
EMBED = """
import csv, sys, time, numpy, {module}
texts = [row["text"] for row in csv.DictReader(open(sys.argv[1], newline="", encoding="utf-8"))]
embed = {function}
began = time.perf_counter()
vectors = embed(texts)
print(time.perf_counter() - began)
numpy.save(sys.argv[2], vectors)
"""
OUR_EMBED = EMBED.format(module="bertjax", function=f"bertjax.load({MODEL!r}).embed")
THEIR_EMBED = EMBED.format(
    module="sentence_transformers",
    function=f"sentence_transformers.SentenceTransformer({MODEL!r}, device='cpu').encode",
)


def timed(*command: object) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": cache}
        began = time.perf_counter()
        ran = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr)
    return time.perf_counter() - began, ran.stdout


def show(name: str, ours: float, theirs: float) -> None:
    print(f"{name}: bertjax {ours:.1f} s, PyTorch {theirs:.1f} s, {theirs / ours:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with BANKING77's train.csv")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has sentence-transformers")
    parser.add_argument("--only", choices=["train", "embed"])
    parser.add_argument("--unpacked", action="store_true", help="also train with one text a row")
    options = parser.parse_args()
    file = options.data / "train.csv"

    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "train":
            ours = timed(sys.executable, "-c", OUR_EMBED, file, f"{scratch}/ours.npy")
            theirs = timed(options.torch_python, "-c", THEIR_EMBED, file, f"{scratch}/theirs.npy")
            show("embed, whole process", ours[0], theirs[0])
            show("embed, the call alone", float(ours[1]), float(theirs[1]))
            difference = np.abs(np.load(f"{scratch}/ours.npy") - np.load(f"{scratch}/theirs.npy")).max()
            print(f"largest difference: {difference:.1e}")
        if options.only != "embed":
            torch_seconds, _ = timed(
                options.torch_python, HERE / "torch_finetune.py", MODEL, file, "--epochs=1", "--learning-rate=1e-4"
            )
            keys = f"model={MODEL}", f"data.train={file}", "data.eval=[]", "train.epochs=1", "train.learning_rate=1e-4"
            for pack in ["true", "false"] if options.unpacked else ["true"]:
                config, output = HERE.parent / "configs/banking77.toml", f"output={scratch}/{pack}"
                seconds, _ = timed(sys.executable, "-m", "bertjax", "train", config, *keys, output, f"data.pack={pack}")
                show(f"one epoch, data.pack={pack}", seconds, torch_seconds)


if __name__ == "__main__":
    main()
