"""The game that a model plays on one masked input, and the evaluators that run it."""
