"""Training a student on what a teacher says of the same texts."""
