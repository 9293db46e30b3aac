"""Repairing a model: its last layer, the refit, and the verdict on it."""
