"""A plugin for SGLang, which draws with each request's own chain.

SGLang finds it through the `sglang.srt.plugins` entry point, so the server needs no option.
"""

from logitsieve.adapters.sglang.plugin import register

__all__ = ["register"]
