"""TensorFlow, and Transformers 4: the last with TensorFlow classes and the converters for TF1 and Megatron."""

import types

import numpy as np
import tensorflow as tf
import torch
import transformers
from serving import named, serve
from transformers.data.metrics import squad_metrics
from transformers.models.megatron_bert.convert_megatron_bert_checkpoint import convert_megatron_checkpoint

torch.set_grad_enabled(False)


def read_bundle(folder):
    reader = tf.train.load_checkpoint(folder)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def resave_bundle(folder, prefix):
    """In half precision and three shards."""
    tensors, parts = list(read_bundle(folder).items()), [f"{prefix}_part{index}" for index in range(3)]
    for index, part in enumerate(parts):
        names, values = zip(*tensors[index::3], strict=True)
        halves = [tf.constant(value, tf.float16) for value in values]
        tf.raw_ops.SaveV2(prefix=part, tensor_names=names, shape_and_slices=[""] * len(names), tensors=halves)
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False)


def run_tf1(folder, inputs):
    config = transformers.BertConfig.from_json_file(f"{folder}/bert_config.json")
    model = transformers.load_tf_weights_in_bert(
        transformers.BertForPreTraining(config), config, f"{folder}/bert_model.ckpt"
    )
    return _run(model.eval(), inputs)


def run_megatron(folder, inputs):
    saved = torch.load(f"{folder}/release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    args = saved["args"]
    activation = "gelu_new" if args.openai_gelu else "gelu"
    config = transformers.MegatronBertConfig(layer_norm_eps=args.layernorm_epsilon, hidden_act=activation)
    state = convert_megatron_checkpoint(None, saved, config)
    model = transformers.MegatronBertForPreTraining(config).eval()
    report = model.load_state_dict(state, strict=False)
    assert set(report.missing_keys) <= {"cls.predictions.decoder.bias"} and not report.unexpected_keys, report
    if args.apply_residual_connection_post_layernorm:  # the converter ignores it; this is what Megatron does
        for layer in model.bert.encoder.layer:
            for norm, output in (layer.attention.ln, layer.attention.output), (layer.ln, layer.output):
                _take_residual_after(norm, output)
    return _run(model, inputs)


def create_keras(folder, class_name, settings, inputs, shard_size):
    kind, rng = getattr(transformers, class_name), np.random.default_rng(0)
    model = kind(kind.config_class(**settings))
    inputs = {
        name: tf.constant(rows) for name, rows in inputs.items() if "Distil" not in class_name or "type" not in name
    }
    model(**inputs)
    for weight in model.weights:
        weight.assign(rng.normal("gamma" in weight.name, 0.2, weight.shape).astype("float32"))
    model.save_pretrained(folder, max_shard_size=shard_size)
    return named(model(**inputs))


def _take_residual_after(norm, output):
    latest = {}
    norm.register_forward_hook(lambda module, arguments, result: latest.update(normed=result))
    output.register_forward_pre_hook(lambda module, arguments: (arguments[0], latest["normed"]))


def _run(model, inputs):
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}
    return named(model.bert(**inputs)) | named(model(**inputs))


def answer_scores(predicted, actual):
    questions = [
        types.SimpleNamespace(qas_id=index, answers=[{"text": text} for text in texts])
        for index, texts in enumerate(actual)
    ]
    exact, f1 = squad_metrics.get_raw_scores(questions, dict(enumerate(predicted)))
    return {"exact_match": sum(exact.values()) / len(actual), "f1": sum(f1.values()) / len(actual)}


serve(read_bundle, resave_bundle, run_tf1, run_megatron, create_keras, answer_scores)
