"""The fast path: the backward pass of the models in `families`, written out for all rows of a Jacobian at once.

A cotangent is the gradient that a backward pass carries. There is one for each scored position and each row.
Start with `backward`, which walks down the blocks and calls `mlp` and `attention` for each.
"""
