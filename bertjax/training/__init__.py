"""The optimizer, the step and the one loop."""
