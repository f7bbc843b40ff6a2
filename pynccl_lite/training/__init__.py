"""`pynccl-lite train`, and `parallelize`. It imports nothing: the process that reads data needs no torch."""
