"""From examples to packed rows. No JAX."""
