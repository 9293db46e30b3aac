"""Whether a model's answers fit a set's labels, and what would fit them better."""
