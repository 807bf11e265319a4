"""`Model`, `load`, and running a model over examples."""
