"""The kernel of a streamed chain, whose operands pass through a pipeline for `wgmma` or a panel for `mma`."""
