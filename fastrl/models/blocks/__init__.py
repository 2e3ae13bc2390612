"""The blocks of a training layer. Each has `forward(work, block, normed)` and `backward(work, block, grad)`.

`forward` returns the block's result and leaves in `work.kept` what `backward` needs. `backward` returns the
gradient of `normed`. The projections that read `normed` are left waiting, until the norm has made it again.
"""
