"""Judging discovered concepts."""
