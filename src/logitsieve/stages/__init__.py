"""What each stage means, with a file for each family."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # So that a new family needs only its own file.
    importlib.import_module(f"{__name__}.{_module.name}")
