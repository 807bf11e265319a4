"""Running a model over examples: predictions, embeddings and evaluation."""
