"""The games of tree ensembles, from their leaves alone."""
