"""Compile for a TPU that is not attached, and say what the step would cost."""
