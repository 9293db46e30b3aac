"""The user's data: sets of examples, and for each kind of input its players and baseline."""
