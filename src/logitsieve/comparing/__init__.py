"""Measuring the text that chains write, beside people's."""
