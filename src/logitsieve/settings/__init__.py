"""Other engines' settings: a reader for each format, and a profile for each engine."""
