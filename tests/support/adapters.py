"""LoRA runs on a tiny model of each family, with random factors in place of training."""

import numpy as np

from bertjax.core.run_config import read_run_config
from bertjax.core.schema import flatten, unflatten
from bertjax.training.start import read_start
from tests.support.examples import examples
from tests.support.helpers import REFERENCE, TOPICS

BASES = {"bert": REFERENCE / "hf-safetensors/model"} | {
    name.rpartition("-")[0]: REFERENCE / "modern" / name / "model"
    for name in (
        *("modernbert-mlm", "mpnet-classifier", "deberta-v3-classifier", "electra-generator"),
        *("albert-pretraining", "nomic-bert-mlm", "eurobert-mlm"),
    )
}


def lora_run(family, task, folder):
    data = examples("classify" if task in ("faq", "pretrain") else task, 24)
    if task == "pretrain":
        (folder / "corpus.txt").write_text("\n\n".join(f"{one['text']}\n{' '.join(TOPICS)}" for one in data))
        data = str(folder / "corpus.txt")
    return {"task": task, "model": str(BASES[family]), "data.train": data, "lora.rank": 2, "lora.alpha": 3}


def lora_setup(family, task, folder, keys=None):
    return read_start(read_run_config(lora_run(family, task, folder), keys))


def as_if_trained(setup):
    rng, tensors = np.random.default_rng(0), flatten(setup.initial_params())
    moved = [name for name in tensors if "/lora_" in name or name.startswith("heads/")]
    return unflatten(
        tensors | {name: tensors[name] + rng.normal(0, 0.1, tensors[name].shape).astype("f") for name in moved}
    )
