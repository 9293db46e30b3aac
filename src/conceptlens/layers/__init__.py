"""Looking inside a model: its layers, their activations, and the head after one."""
