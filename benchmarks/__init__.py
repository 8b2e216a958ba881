"""Measurements behind docs/speed.md. Run them with `make bench`."""
