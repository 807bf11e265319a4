"""One file a model family. No JAX."""
