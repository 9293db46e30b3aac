"""The study of Liu et al.: how stable, consistent, early and robust concepts are, by order."""
