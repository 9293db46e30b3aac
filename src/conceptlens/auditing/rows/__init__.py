"""The concepts of a table's rows: its columns, its leaks, its weak slices and its proxies."""
