"""The model, as pure Flax modules."""
