"""Matching questions to the answers of an FAQ, from a few examples of each."""
