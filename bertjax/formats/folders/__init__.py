"""Each format on disk: which files make a model, read with a container and named by a dialect."""
