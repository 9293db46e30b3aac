"""What each player and each group of players is worth: dividends, values and indices."""
