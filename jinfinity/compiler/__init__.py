"""Turns a JAX function into stages that each fit the device, and compiles them.

The passes run in this order. `planning/search.py` runs 2 to 8, with smaller limits until they fit.

1. Trace (`tracing`, `graph`) the function into a flat `Graph` of operations.
2. Inline (`inlining`, `shard_maps`, `views`) the scans, remats and `shard_map`s that hold too many
   weights.
3. Window (`windows`, `slicing`, `tiling`): read each weight array in windows of a bounded size.
   If activations do not fit, loop over tiles of them (`sequence`, `following`, `tile_loops`).
4. Partition (`partition`) the operations into stages.
5. Differentiate (`autodiff`) stage by stage, with activation checkpointing. This gives a `Program`.
6. Micro-batch (`microbatches`): repeat each stage's calls, and accumulate their gradients.
7. Shard (`spmd`) the program over a mesh, with all-gathers and reduce-scatters as in FSDP.
8. Compile (`executables`, `cache_keys`) each distinct call once.

`costs` and `stand_ins` let a plan price what it does not run. `lazy_init` initialises weights that
are larger than the device. Before step 2, `control_flow` cuts a forward pass at the loops and
branches around the whole model. `source_lines` finds the user's line for an error.
"""
