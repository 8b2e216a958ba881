"""Commands as people paste them. They are only read, never run."""
