"""How fast the held-out loss falls with configs/bert_modern.toml's recipe and with BERT's, at BERT-tiny's size.

python benchmarks/pretraining/recipe.py wikitext2/test.txt wikitext2/valid.txt

A loss depends on the vocabulary and on how much is hidden. So both runs read the same tokens in the same order, and
are evaluated on the same masks, at 15%. They have the same steps, peak learning rate and weights in their layers.
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bertjax.core.run_config import RunConfig, read_run_config
from bertjax.data.corpus.prepare import prepare
from bertjax.parallel.mesh import make_mesh
from bertjax.training.build import build_run
from bertjax.training.datasets import HeldOut

CONFIGS = Path(__file__).parents[2] / "configs"
SHARED = (
    "data.max_length",
    "pretrain.document_start",
    "corpus.rows_per_read",
    "train.batch_size",
    "train.learning_rate",
)
# A gated MLP has three matrices, so it gets two thirds of BERT's width. The second layer is local.
TINY = {"num_layers": 2, "hidden_size": 128, "num_heads": 2, "intermediate_size": 341, "local_window": 16}
EVALUATIONS = 4


def held_out_losses(run: RunConfig) -> Iterator[tuple[int, float]]:
    built = build_run(run, make_mesh())
    start = built.start
    steps = built.steps
    held_out = dataclasses.replace(start.task, mask_rate=0.15).eval_dataset(run.data.eval, (), run, start.featurizer)
    state = built.step.init(start.initial_params())
    for done in range(1, steps + 1):
        state, _ = built.step(state, built.batch_at(done - 1))
        if done % (steps // EVALUATIONS) == 0:
            yield done, built.evaluate(state.params, HeldOut(held_out, None)).metrics["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("eval")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as corpus:
        keys = {"data.train": corpus, "data.eval": args.eval, "tokenizer.source": corpus, "tokenizer.kind": "bpe"}
        keys |= {"train.steps": args.steps, "train.seed": args.seed}
        bert = read_run_config(CONFIGS / "wikitext2.toml", keys)
        keys |= {key: bert.dotted()[key] for key in SHARED}
        modern = read_run_config(CONFIGS / "bert_modern.toml", keys | {"architecture": TINY})
        prepare([args.train], corpus, "tiny", bert)
        for name, run in ("BERT", bert), ("modern", modern):
            for step, loss in held_out_losses(run):
                print(f"{name}, step {step}: {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
