"""fastrl's Triton kernels. Private: `fastrl.ops.backends.interface` holds their contract.

Kernel parameters carry no annotation but `tl.constexpr`, since Triton reads one as a cast. A kernel is
compiled anew for each integer argument that becomes 1 or a multiple of 16, so sizes that change from call to
call opt out, unless vector loads depend on them.

A scalar condition joins a block of them through `tl.where`: the interpreter mistypes `scalar & block`.
"""
