"""What each stage did to a row, and what became of any token."""

from logitsieve.explaining.explain import explain, explain_request
from logitsieve.explaining.explanation import Explanation

__all__ = ["Explanation", "explain", "explain_request"]
