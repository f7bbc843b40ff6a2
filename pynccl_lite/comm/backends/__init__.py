"""What moves a communicator's bytes. Users know a backend as `comm.engine`.

`base` is the interface, and `steps` what a backend is asked to run. `nccl/` serves CUDA memory, and `host/` the CPU's.
"""
