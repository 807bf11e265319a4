"""From users' files to rows of cells. No JAX."""
