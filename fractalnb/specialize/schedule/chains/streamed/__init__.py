"""Searching the equations for chains whose right operands lie in global memory. Attention is the usual example."""
