"""Errors, notices, paths and settings: nothing of BERT."""
