"""Tile lowering: a group of stages and their tilings go in, and one kernel of tile IR comes out.

`kernel.make_kernel` is the entry point. It hands each stage to `elements`, `products`, `outer_sums`, `rows`, `sweeps`,
`loops` or `chains`, which build their statements with the modules beside them, and puts one of `task_loops` around the
stages.
"""
