"""An export's README.md and serving.json. The card's snippets are what the export's check runs."""

from collections.abc import Mapping
from pathlib import Path

from bertjax.architectures.registry import ARCHITECTURES, family_for
from bertjax.base import storage
from bertjax.base.notices import notice
from bertjax.core import prompts
from bertjax.core.checkpoint import Checkpoint
from bertjax.formats import labels, serving_file, tokenizer_files
from bertjax.formats.exports import hub_card, signature
from bertjax.formats.peft import adapter_of
from bertjax.formats.sentence_transformers import is_embedder
from bertjax.formats.targets import ONNX, STABLEHLO, STABLEHLO_WEIGHTS

CARD, SECOND_CARD, SETTINGS = "README.md", "README.bertjax.md", serving_file.NAME
_MARK = "Exported by bertjax"

# By format: the runtime, its imports, how it opens the model and how it calls it.
_RUNTIMES = {
    "onnx": (
        "onnxruntime",
        "import numpy as np\nimport onnxruntime",
        f'session = onnxruntime.InferenceSession("{ONNX}")',
        "dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))",
    ),
    "savedmodel": (
        "tensorflow",
        "import numpy as np\nimport tensorflow as tf",
        'model = tf.saved_model.load(".")',
        '{name: value.numpy() for name, value in model.signatures["serving_default"](**inputs).items()}',
    ),
    "stablehlo": (
        "jax",
        "import jax.export\nimport numpy as np\nfrom safetensors.flax import load_file",
        f'with open("{STABLEHLO}", "rb") as file:\n    model = jax.export.deserialize(bytearray(file.read()))\n'
        f'weights = load_file("{STABLEHLO_WEIGHTS}")',
        "model.call(weights, inputs)",
    ),
}
_TEXTS = {
    "span": [("Where is the cat?", "The cat sat on the mat.")],
    "choice": [("The glass fell.", "It broke."), ("The glass fell.", "It sang.")],
}


def input_type(format: str) -> str:
    return "int64" if format in ("onnx", "hf", "peft") else "int32"


def snippets(checkpoint: Checkpoint, format: str) -> dict[str, str]:
    """By the runtime's package. Each defines `run`, from named arrays to named arrays, or else `model`."""
    if format == "hf":
        return _transformers_snippets(checkpoint)
    if format == "peft":
        return _peft_snippets(checkpoint)
    runtime, imports, opening, call = _RUNTIMES[format]
    code = f"{opening}\n\n\ndef run(inputs):\n    return {call}\n"
    if checkpoint.tokenizer is None:
        return {runtime: f"{imports}\n\n{code}"}
    pad, outer = _padding_id(checkpoint), _outer(checkpoint)
    direction = ', direction="left"' if checkpoint.tokenizer.truncation_side == "left" else ""
    one_type = 'inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])\n'
    one_type = one_type if checkpoint.config.type_vocab_size == 1 else ""
    usage = f"""

tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({checkpoint.limit}{direction})
tokenizer.enable_padding(pad_id={pad})
encodings = tokenizer.encode_batch({_texts(checkpoint, _default_prompt(checkpoint))})
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
inputs = {{name: [getattr(one, field) for one in encodings] for name, field in fields.items()}}
{one_type}outputs = run({{name: np.{input_type(format)}(rows){outer} for name, rows in inputs.items()}})
print(outputs)
"""
    if (checkpoint.task or {}).get("name") == "classify":
        imports = f"import json\n\n{imports}"
        usage += f"""with open("{SETTINGS}", encoding="utf-8") as file:
    labels = json.load(file)["task"]["labels"]
print([labels[index] for index in outputs["logits"].argmax(-1)])
"""
    return {runtime: f"{imports}\nfrom tokenizers import Tokenizer\n\n{code}{usage}"}


def duties(checkpoint: Checkpoint) -> list[str]:
    """What the caller of a graph must do about the prompts, as it takes token ids."""
    pooling, default = checkpoint.pooling, _default_prompt(checkpoint)
    named = {name: text for name, text in [("by default", default), *pooling.prompts] if text}
    if pooling.is_cross_encoder:
        return [f"put the prompt {default!r} before each query yourself"] if default else []
    if not named or "sentence_embedding" not in signature.output_axes(checkpoint):
        return []
    listed = ", ".join(f"{text!r} ({name})" for name, text in named.items())
    found = [f"put the prompt before each text yourself: {listed}"]
    if not pooling.include_prompt:
        found.append("`sentence_embedding` leaves out the tokens of these prompts; for any other, export as hf")
    return found


def name_in(folder: Path) -> str:
    """A README.md that the user wrote stays."""
    path = storage.as_path(folder) / CARD
    if not path.exists() or _MARK.encode() in path.read_bytes():
        return CARD
    notice(f"{path} is not bertjax's, so it stays, and the model's card is {SECOND_CARD}")
    return SECOND_CARD


def write(checkpoint: Checkpoint, path: Path, format: str, checks: Mapping[str, str]) -> None:
    """`checks` says, for each runtime, how its check went."""
    config, task, outputs = checkpoint.config, checkpoint.task or {}, signature.output_axes(checkpoint)
    family = ARCHITECTURES[config.family].class_name if config.family in ARCHITECTURES else "BERT"
    kind = f"{family} of {config.num_layers} layers" if config.num_layers else "TextCNN"
    padding = f" with the id {_padding_id(checkpoint)}" if checkpoint.tokenizer else ""
    purpose = "finding replaced tokens" if "discriminator" in checkpoint.heads else "embed"
    lines = [
        f"# {kind}, {config.hidden_size} wide, for {task.get('name', purpose)}\n",
        f"{_MARK} as {format}. It takes up to {checkpoint.limit} tokens, padded on the right{padding}. "
        "Take the attention mask from the tokenizer, and never from the ids. "
        f"`{SETTINGS}` has the task, its labels in the order of the logits, and the pooling.\n",
    ]
    if format not in ("hf", "peft"):
        lines += [f"{duty[0].upper()}{duty[1:]}.\n" for duty in duties(checkpoint)]
        shapes: dict[str, tuple[str, signature.Axes]]
        shapes = {name: (input_type(format), signature.input_axes(checkpoint)) for name in signature.INPUTS}
        shapes |= {name: ("float32", axes) for name, axes in outputs.items()}
        lines += ["| Tensor | Type | Shape |", "|---|---|---|"]
        lines += [f"| `{name}` | {kind} | [{', '.join(map(str, axes))}] |" for name, (kind, axes) in shapes.items()]
        lines += [""]
    elif not checks:
        lines += ["Transformers has no class with this head, so only bertjax runs it, and it was not checked.\n"]
    if format == "peft" and (base := adapter_of(checkpoint).base).startswith("./"):
        lines += [f"The base model was a local one. Put its path in place of {base!r}.\n"]
    for runtime, code in snippets(checkpoint, format).items():
        lines += [f"## With {runtime}\n", "Run this in the model's folder.\n", f"```python\n{code}```\n"]
        lines += [f"{checks[runtime]}.\n"]
    head = [hub_card.metadata(checkpoint, format)] if format in ("hf", "peft") else []
    path.write_text("\n".join([*head, *lines, *hub_card.training(checkpoint)]), encoding="utf-8")


def _transformers_snippets(checkpoint: Checkpoint) -> dict[str, str]:
    if labels.task_head(checkpoint.heads) in family_for(checkpoint).absent_classes:
        return {}
    kind = "AutoModel" + labels.class_suffix(checkpoint.heads, "ForPreTraining").removeprefix("Model")
    code = f'import torch\nfrom transformers import AutoTokenizer, {kind}\n\nmodel = {kind}.from_pretrained(".")\n'
    if checkpoint.tokenizer is None:
        return {"transformers": code}
    texts = _texts(checkpoint, prompts.for_classifier(checkpoint.pooling))
    code += f"""tokenizer = AutoTokenizer.from_pretrained(".")
inputs = tokenizer({texts}, padding=True, truncation=True, return_tensors="pt")
with torch.no_grad():
    print(model(**{"{name: x[None] for name, x in inputs.items()}" if _outer(checkpoint) else "inputs"}))
"""
    embedding = f"""import torch
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(".", device="cpu")
print(model.encode({_texts(checkpoint)}))
"""
    return {"transformers": code} | ({"sentence_transformers": embedding} if is_embedder(checkpoint) else {})


def _peft_snippets(checkpoint: Checkpoint) -> dict[str, str]:
    """Transformers' snippet, with the adapter put on its base."""
    adapter, names = adapter_of(checkpoint), labels.write_task(checkpoint).get("id2label")
    arguments = repr(adapter.base) + (f", revision={adapter.revision!r}" if adapter.revision else "")
    arguments += f", num_labels={len(names)}, ignore_mismatched_sizes=True" if names else ""
    if not (code := _transformers_snippets(checkpoint).get("transformers")):
        return {}
    opening = f'.from_pretrained({arguments})\nmodel = PeftModel.from_pretrained(model.float(), ".")'
    code = code.replace("import torch\n", "import torch\nfrom peft import PeftModel\n", 1)
    return {"peft": code.replace('.from_pretrained(".")', opening, 1)}


def _padding_id(checkpoint: Checkpoint) -> int:
    return tokenizer_files.padding_id(checkpoint).get("pad_token_id", 0)


def _texts(checkpoint: Checkpoint, prompt: str = "") -> str:
    texts = next((texts for head, texts in _TEXTS.items() if head in checkpoint.heads), None)
    shown = repr(texts or ["Where is my parcel?", "Thank you!"]).replace("'", '"')
    return f"[{prompt!r} + text for text in {shown}]" if prompt else shown


def _default_prompt(checkpoint: Checkpoint) -> str:
    if "sentence_embedding" in signature.output_axes(checkpoint):
        return prompts.text_of(checkpoint.pooling)
    return prompts.for_classifier(checkpoint.pooling)


def _outer(checkpoint: Checkpoint) -> str:
    return "[None]" if "choice" in checkpoint.heads else ""
