"""Auditing a classifier of images."""
