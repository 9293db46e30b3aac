"""Tree ensembles of several libraries, in one form."""
