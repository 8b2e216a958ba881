"""Models, and the one loop that generates text with them."""

from logitsieve.generation.loading import load_model
from logitsieve.generation.model import Model
from logitsieve.generation.reply import Reply, generate

__all__ = ["Model", "Reply", "generate", "load_model"]
