"""The user's data.

``examples`` is a set of inputs, which ``sets/`` reads. ``classes`` matches its labels to the
model's outputs, with the tests in ``checks/``. ``kinds/`` masks one input, with the players and
baselines in ``masking/``.
"""
