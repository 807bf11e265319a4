"""Configs, the parameter schema and the types that every other layer shares. No JAX."""
