"""Draw from logits whose vocabulary is split over ranks, without gathering them."""

from logitsieve.adapters.sharded.call import sample

__all__ = ["sample"]
