"""``cache=``: the identity of a model, and the store that keeps its scores."""
