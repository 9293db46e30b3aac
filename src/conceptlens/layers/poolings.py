"""The ways in which a layer's positions become one vector. ``Concepts`` needs no PyTorch."""

ENDS = ("first", "last")
POOLINGS = ("auto", "flatten", "mean", *ENDS)
