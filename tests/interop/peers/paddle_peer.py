"""PaddlePaddle and PaddleNLP."""

import json
import zlib  # noqa: F401  (Paddle exports its own zlib symbols, which crash Python's if they load first)
from pathlib import Path

import numpy as np
import paddle
from paddlenlp import transformers
from serving import named, serve


def create(folder, class_name, settings):
    kind, rng = getattr(transformers, class_name), np.random.default_rng(0)
    model = kind(kind.config_class(**settings))
    for name, tensor in model.named_parameters():
        tensor.set_value(rng.normal("norm" in name and "weight" in name, 0.2, tensor.shape).astype("float32"))
    model.save_pretrained(folder)


def run(folder, inputs):
    [class_name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model = getattr(transformers, class_name).from_pretrained(folder)
    model.eval()
    inputs = {name: paddle.to_tensor(rows) for name, rows in inputs.items()}
    encoded = named(model.base_model(**inputs, return_dict=True)) if inputs["input_ids"].ndim == 2 else {}
    stored = paddle.load(f"{folder}/model_state.pdparams").keys()
    return {
        **encoded,
        **named(model(**inputs, return_dict=True)),
        "labels": list(model.config.id2label.values()),
        "problems": sorted(stored ^ model.state_dict().keys()),
    }


def tokenize(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {str(index): tokenizer(text)["input_ids"] for index, text in enumerate(texts)}


serve(create, run, tokenize)
