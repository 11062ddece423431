"""`DistributedOptimizer` and the modules that only it uses."""

from .wrapper import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
