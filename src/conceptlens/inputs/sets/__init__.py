"""Reading a set of inputs in any form, and telling its labels from what the model takes."""
