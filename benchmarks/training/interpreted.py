"""Train each family on real data through the TPU kernels, interpreted, and compare its losses with XLA's attention's.

The kernels are those that `compute.attention=auto` takes on a TPU. Each of their launches is counted as it runs.
It exits with 1 if a curve differs, or if a layer's attention did not go through a kernel.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl

import bertjax

LAYERS = 2
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}

# Weights that are five times the usual size, so that attention is far from uniform and a fault in it shows.
SIZES = {
    "vocab_size": 2000,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 256,
    "initializer_range": 0.1,
}
BERT = {"model_type": "bert"}
MPNET = {"model_type": "mpnet", "max_position_embeddings": 514}
MODERNBERT = {"model_type": "modernbert", "local_attention": 128, "global_attn_every_n_layers": 3}
DEBERTA = {
    "model_type": "deberta-v2",
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


class Run(NamedTuple):
    model: dict[str, Any]
    """Its `config.json`, without the sizes"""
    task: str
    file: str
    length: int
    batch_size: int


WIKITEXT, BANKING = "wikitext2/valid.txt", "banking77/train.csv"
RUNS = {
    "bert-wikitext": Run(BERT, "pretrain", WIKITEXT, 128, 8),
    "bert-banking": Run(BERT, "classify", BANKING, 128, 64),
    "mpnet-banking": Run(MPNET, "classify", BANKING, 128, 64),
    "mpnet-wikitext": Run(MPNET, "pretrain", WIKITEXT, 256, 4),
    "deberta-wikitext": Run(DEBERTA, "pretrain", WIKITEXT, 256, 4),
    "modernbert-512": Run(MODERNBERT, "pretrain", WIKITEXT, 512, 2),
    "modernbert-1024": Run(MODERNBERT, "pretrain", WIKITEXT, 1024, 2),
}


@contextlib.contextmanager
def counted_launches() -> Iterator[Counter[str]]:
    """How often each Pallas kernel runs. A launch is counted when its first result reaches the host."""
    launches, pallas_call = Counter[str](), pl.pallas_call

    def counted_call(*arguments: Any, name: str, **options: Any) -> Callable[..., Any]:
        def launch(*operands: Any) -> Any:
            results = pallas_call(*arguments, name=name, **options)(*operands)
            jax.debug.callback(lambda _: launches.update([name]), jax.tree.leaves(results)[0])
            return results

        return launch

    with mock.patch.object(pl, "pallas_call", counted_call):
        yield launches
        jax.effects_barrier()


def train(run: Run, attention: str, options: argparse.Namespace) -> np.ndarray:
    """Each step's loss and gradient norm."""
    with tempfile.TemporaryDirectory() as folder:
        model, output = Path(folder, "config.json"), Path(folder, "run")
        model.write_text(json.dumps(run.model | SIZES))
        config = {
            "task": run.task,
            "model": str(model),
            "output": str(output),
            "data": {"train": str(options.data / run.file), "max_length": run.length},
            "train": {"steps": options.steps, "batch_size": run.batch_size, "learning_rate": 2e-3, "log_every": 1},
            "compute": {"attention": attention, "dtype": options.dtype},
        }
        bertjax.train(config)
        lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        return np.array([(line["loss"], line["grad_norm"]) for line in lines if "grad_norm" in line])


def compare(name: str, options: argparse.Namespace) -> bool:
    """Print a run's row of the table, and say whether the kernels ran and gave XLA's curves."""
    with counted_launches() as launches:
        plain = train(RUNS[name], "xla", options)
        is_plain = not launches
        # Off a TPU this interprets auto's kernels, in auto's order, and never falls back to XLA's attention.
        fused = train(RUNS[name], "pallas", options)
    loss_gap, norm_gap = np.abs(fused / plain - 1).max(axis=0)
    backward = sum(count for kernel, count in launches.items() if kernel.endswith("backward"))
    cells = [
        name,
        ", ".join(f"{kernel} {count}" for kernel, count in launches.items()),
        f"{fused[0, 0]:.5f}",
        f"{fused[-1, 0]:.5f}",
        f"{plain[-1, 0]:.5f}",
        f"{loss_gap:.1e}",
        f"{norm_gap:.1e}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    has_run = is_plain and backward >= LAYERS * options.steps * jax.device_count()
    return has_run and bool(loss_gap < TOLERANCES[options.dtype] and norm_gap < 10 * TOLERANCES[options.dtype])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {WIKITEXT} and {BANKING}")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    options = parser.parse_args()
    print("| Run | Launches | First loss | Last loss | XLA's last loss | Largest gap: loss | Gradient norm |")
    print("|---|---|---|---|---|---|---|")
    if failed := [name for name in options.runs if not compare(name, options)]:
        sys.exit(f"these did not train through the kernels as they do with XLA's attention: {', '.join(failed)}")


if __name__ == "__main__":
    main()
