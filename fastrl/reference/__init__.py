"""The plain-PyTorch definition of every op: the kernels' oracle, and the fallback where there are none.

These functions trust their arguments; `fastrl.ops` checks them.
"""
