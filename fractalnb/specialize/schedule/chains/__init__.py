"""Forming chains: equations go in, and a `ChainStage` comes out for each run of products that can stay on the chip.

`fractalnb.ir.chain` defines the steps that a chain is made of. `streamed` and `staged` form its two kinds.
"""
