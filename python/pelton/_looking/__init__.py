"""Looking inside: where the time goes, and what values pass."""
