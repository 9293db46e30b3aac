"""Looking inside a model: its layers, their activations, and the head after one."""

# The ways in which a layer's positions become one vector. Here they load without PyTorch.
ENDS = ("first", "last")
POOLINGS = ("auto", "flatten", "mean", *ENDS)
