"""The explanation of one input: its options, its fit and its wording."""
