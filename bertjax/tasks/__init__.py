"""The fine-tuning tasks, each with its own records and reader."""
