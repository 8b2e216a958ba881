"""Scripts that generate parts of the manual."""
