"""A few AND and OR concepts from the values of all 2ⁿ coalitions."""
