"""A logits processor for vLLM's V2 model runner, which draws with each request's own chain.

```sh
vllm serve MODEL --logits-processors logitsieve.adapters.vllm:ChainProcessor
```
"""

from logitsieve.adapters.vllm.processor import ChainProcessor

__all__ = ["ChainProcessor"]
