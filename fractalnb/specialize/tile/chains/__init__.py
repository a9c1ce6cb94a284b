"""A `ChainStage` goes in, and tile IR comes out. `streamed` and `staged` bring the operands to the tensor cores."""
