"""From raw text to masked rows, and the task that learns from them."""
