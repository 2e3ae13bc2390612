"""The plain-PyTorch definition of every op: the oracle for the kernels, and the fallback where there are none.

These functions trust their arguments; `fastrl.ops` checks them.
"""
