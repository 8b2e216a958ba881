"""`verify`: checking draft tokens for speculative decoding."""

from logitsieve.speculative.verify import Verified, verify

__all__ = ["Verified", "verify"]
