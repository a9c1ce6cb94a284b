"""The shared memory of a staged chain: what fills it, what reads it, and the barriers in between."""
