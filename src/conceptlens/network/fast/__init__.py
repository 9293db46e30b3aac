"""Sharing the work of a convolutional network between the masked versions of one image.

A position of a feature map that sees k players takes at most 2ᵏ values over all masks, so it is
computed once for each state of those players. ``trace`` records the model as a list of steps,
``local`` proves which of them are local, ``tables`` and ``operations`` compute those, and ``run``
hands the rest over to ordinary dense batches.
"""
