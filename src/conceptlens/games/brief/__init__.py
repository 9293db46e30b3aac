"""Shorter explanations of a game, refitted to the scores that a longer one came from."""
