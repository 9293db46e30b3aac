"""Editing inputs, and measuring what that changes."""
