"""OpenAI's routes for text, on the one decoding loop."""
