"""Make transformers draw with a chain and a seed.

```python
output = generate(model, "TopP(0.9)", seed=7, **inputs)
```
"""

from logitsieve.adapters.transformers.generate_call import generate
from logitsieve.adapters.transformers.processor import ChainProcessor as ChainProcessor
from logitsieve.adapters.transformers.processor import generate_kwargs
from logitsieve.adapters.transformers.rollouts import Rollout, rollout

__all__ = ["Rollout", "generate", "generate_kwargs", "rollout"]
