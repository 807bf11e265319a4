"""Exports for other runtimes, each checked in its runtime."""
