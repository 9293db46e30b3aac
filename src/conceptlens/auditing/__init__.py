"""Finding a shortcut, counting its cost, removing it, and proving that it is gone."""
