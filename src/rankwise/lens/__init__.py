"""The Jacobian lens: fitting it, storing it, and reading a model's layers through it.

A fit goes through these modules in order:

- `corpus` and `prompts` choose the prompts, and `planning` divides them among the shards.
- `shard` asks `estimator` for each prompt's Jacobians, which come from `fast/` or from `autograd`.
- `accumulator` adds them up, `checkpoint` stores the sums, and `results` writes the lens.

`readout`, `page` and `evaluate` read a model through a finished lens.

`intervene` steers, swaps, ablates and decomposes. `changes` has the formulas, `pursuit` finds a decomposition,
and `trial` runs the model with the changes and with a random control.
"""
