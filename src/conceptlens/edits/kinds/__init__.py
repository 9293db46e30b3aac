"""One file for each kind of edit."""
