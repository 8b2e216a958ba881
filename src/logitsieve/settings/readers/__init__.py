"""A reader for each format. A text reader has `start`, where its format begins, and `read`."""
