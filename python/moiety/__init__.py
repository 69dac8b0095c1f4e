"""Mixture-of-Experts training whose result does not depend on the parallel layout.

`moiety.torch` has the layer for PyTorch models. This module needs no PyTorch.
"""

from moiety._native import library as _library
from moiety._trainer import Trainer

__all__ = ["Trainer", "__version__"]
__version__: str = _library.moiety_version().decode()
