"""The parts of a card that the Hugging Face Hub indexes, and those that say how the model was trained."""

import json
from collections.abc import Mapping
from typing import Any

from bertjax.core.checkpoint import Checkpoint
from bertjax.formats.sentence_transformers import is_embedder

_PIPELINES = {
    **dict.fromkeys(("classify", "multilabel", "regress"), "text-classification"),
    **dict.fromkeys(("embed", "faq"), "sentence-similarity"),
    "rerank": "text-ranking",
    "choice": "multiple-choice",
    "tag": "token-classification",
    "span": "question-answering",
    "pretrain": "fill-mask",
}


def metadata(checkpoint: Checkpoint, format: str) -> str:
    """The YAML block that opens the card."""
    from huggingface_hub import EvalResult, ModelCardData

    known, embeds = checkpoint.provenance, is_embedder(checkpoint)
    usual = "sentence-similarity" if embeds else "feature-extraction"
    pipeline = _PIPELINES.get((checkpoint.task or {}).get("name", ""), usual)
    data, metrics = known.get("data") or {}, known.get("metrics") or {}
    scored_on = ", ".join(data.get("eval", ())) or f"a held-out share of {', '.join(data.get('train', ()))}"
    if overlap := known.get("overlap"):  # the Hub shows these figures with no room for a caveat
        metrics = overlap["eval_without_them"]
        scored_on += ", without the examples that are in the training data"
    results = [
        EvalResult(pipeline, "custom", scored_on, name, round(value, 4))
        for name, value in metrics.items()
        if name not in ("examples", "queries")
    ]
    card = ModelCardData(
        library_name="peft" if format == "peft" else "sentence-transformers" if embeds else "transformers",
        pipeline_tag=pipeline,
        base_model=known.get("base_model"),
        tags=["bertjax"],
        model_name=pipeline if results else None,
        eval_results=results or None,
    )
    return f"---\n{card.to_yaml()}\n---\n"


def training(checkpoint: Checkpoint) -> list[str]:
    """Names and values stand in a code block, where none of them can become markup."""
    known = checkpoint.provenance
    keys = {"model": known["base_model"]} if known.get("base_model") else {}
    keys |= {f"data.{key}": files for key, files in (known.get("data") or {}).items()}
    lines = _section("Training", keys | (known.get("settings") or {}))
    lines += _section("Evaluation", _rounded(known.get("metrics") or {}))
    if overlap := known.get("overlap"):
        lines.append(f"Of these examples, {int(overlap['in_training']):,} are also in the training data.\n")
        lines += _section("Evaluation without them", _rounded(overlap["eval_without_them"]))
    return lines


def _section(title: str, values: Mapping[str, Any]) -> list[str]:
    block = "".join(f"{json.dumps(key)[1:-1]} = {json.dumps(value)}\n" for key, value in values.items())
    return [f"## {title}\n", f"~~~\n{block}~~~\n"] if values else []


def _rounded(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in metrics.items()}
