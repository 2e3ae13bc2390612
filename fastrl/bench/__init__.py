"""The benchmark suite behind `fastrl bench`. docs/performance.md gives the method.

This file imports nothing, because a peer's own interpreter loads the worker from this package.
"""
