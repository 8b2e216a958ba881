"""The ways to run a chain, and what they all take and give."""
