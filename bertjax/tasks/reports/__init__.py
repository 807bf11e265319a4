"""What a model gets right and wrong, as data, as text and as a page."""
