"""Checkpoints on disk, to and from the one parameter tree. No JAX."""
