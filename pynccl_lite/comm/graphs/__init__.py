"""Array work and collectives in one CUDA graph.

`capture` runs the block, `graph` is what it gives and replays, and `cuda_graph` makes one through torch or the driver.
"""
