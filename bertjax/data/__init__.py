"""From users' files to packed batches. No JAX."""
