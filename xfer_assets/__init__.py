"""Dagster assets that move data between document stores and files.

The exports are declared in `__init__.pyi` and imported on first use, so that worker processes and
`xfer --help` never import Dagster.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
