"""Auditing a classifier of texts."""
