"""logitsieve inside other engines. Each module needs its engine to be installed."""
