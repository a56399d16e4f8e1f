"""Whole engines with and without the plugin. Run `python -m benchmarks.engines --help`.

Each engine has a module here that says how to pack, configure and start it.
"""

import importlib
from types import ModuleType

ENGINES = ("sglang", "vllm")


def adapter(engine: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{engine}")
