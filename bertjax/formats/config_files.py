"""Other programs' config files. Each key is read, is known to leave results alone, or is named in a notice."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bertjax.base.files import read_optional_json
from bertjax.base.notices import notice

# Patterns for the keys that need no reading. `key=value`, with the value in JSON, is for that value alone.
_PROVENANCE = ("_*", "*_version", "*name_or_path", "*model_name", "model_type", "dtype", "torch_dtype")
MODEL_KEYS = (
    *_PROVENANCE,
    # What the tensors or the tokenizer tell as well.
    *("architectures", "id2label", "label2id", "num_labels", "problem_type", "tokenizer_class", "*_token_id*"),
    *("tie_weights_", "tie_word_embeddings", "sinusoidal_pos_embds", "embedding_size", "type_vocab_size"),
    # How it is run or trained.
    *("output_*", "return_dict*", "use_cache", "gradient_checkpointing", "torchscript", "use_bfloat16", "xla_device"),
    *("chunk_size_feed_forward", "*attn_implementation", "finetuning_task", "*dropout*", "tf_legacy_loss"),
    *("transformers.js_config", "task_specific_params", "language", "name", "layerdrop"),
    *("adv_bound", "adv_grad_factor", "sigma"),  # StructBERT's adversarial training
    # Google's code wrote these and never read them.
    *("directionality", "pooler_fc_size", "pooler_num_*", "pooler_size_per_head", "pooler_type"),
    # Old releases of Transformers saved the settings of text generation with every model.
    *("do_sample", "early_stopping", "m??_length", "num_beam*", "num_return_sequences", "temperature", "*_penalty"),
    *("top_?", "typical_p", "*no_repeat_ngram_size", "remove_invalid_values"),
    *("is_encoder_decoder=false", "tie_encoder_decoder=false", "is_decoder=false", "add_cross_attention=false"),
    *('position_embedding_type="absolute"', "use_task_id=false", "task_type_vocab_size", "task_id=0"),
    *("sbert_ce_default_activation_function=*Identity*", "sentence_transformers=*Identity*"),
)
TOKENIZER_KEYS = (
    *_PROVENANCE,
    *("*_file", "backend", "is_local", "local_files_only", "use_fast", "from_slow", "legacy", "init_class"),
    *("model_max_length", "max_len", "model_input_names", "bos_token", "eos_token", "processor_class"),
    # Decoding and offsets, and what the last call before saving was given.
    *("clean_up_tokenization_spaces", "errors", "trim_offsets", "keep_accents=true", "max_length", "stride"),
    *("pad_to_multiple_of", "pad_token_type_id", "padding", "truncation", "return_tensors"),
    *('truncation_strategy="longest_first"', 'padding_side="right"', "do_basic_tokenize=true"),
    *("split_special_tokens=false", "add_prefix_space", "tokenize_chinese_chars", "strip_accents"),
)
SENTENCE_KEYS = (
    *("__version__", 'model_type="SentenceTransformer"', 'model_type="CrossEncoder"', "activation_fn=*Identity*"),
    *("*embedding_dimension", "in_features", "out_features", "include_prompt=true", 'similarity_fn_name="cosine"'),
    *('transformer_task="feature-extraction"', 'transformer_task="sequence-classification"', "unpad_inputs"),
    *('modality_config={"text": {"method": "forward", *}}', 'module_*_name="sentence_embedding"'),
    *('module_output_name="token_embeddings"', 'module_output_name="scores"'),
)


class ConfigFile(dict[str, Any]):
    """The first of these JSON files that has anything in it. It remembers which keys were asked for."""

    def __init__(self, *paths: Path) -> None:
        self._asked: set[str] = set()
        for self._path in paths:
            self.update(read_optional_json(self._path))
            if self:
                break

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def report_unread(self, harmless: Iterable[str]) -> None:
        unread = []
        for key, value in self.items():
            if key not in self._asked and not _is_blank(value):
                setting = f"{key}={json.dumps(value, ensure_ascii=False)}"
                if not any(fnmatchcase(setting if "=" in one else key, one) for one in harmless):
                    unread.append(setting if len(setting) <= 200 else f"{setting[:200]}...")
        if unread:
            notice(f"{self._path}: bertjax does not apply {', '.join(unread)}, so results may differ")


def _is_blank(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else [value]
    return all(one in (None, "", [], {}) for one in values)
