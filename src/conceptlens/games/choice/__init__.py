"""Choosing the few AND and OR concepts that explain a game."""
