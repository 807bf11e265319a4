"""Bytes to named arrays, and back."""
