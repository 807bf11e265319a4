"""What each framework calls BERT's tensors and settings."""
