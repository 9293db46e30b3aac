"""The explanations of many inputs, and what they have in common."""
