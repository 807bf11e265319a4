"""Configs, the parameter schema, `Batch` and the tokenizer. No JAX."""
