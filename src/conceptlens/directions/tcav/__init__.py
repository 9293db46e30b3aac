"""Testing with concept activation vectors: probes, and their significance."""
