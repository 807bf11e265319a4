"""Errors, notices, files and settings. Nothing here knows of BERT."""
