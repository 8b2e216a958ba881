"""A reader for each format. A text reader has `start`, where its format begins, and `read`.

A reader accounts for all that follows its start. Each part becomes an entry, is known to have no
bearing on sampling, or is marked as unread. `leftovers.py` decides for what no reader knows.
"""
