"""The backend for CUDA memory.

`backend` makes the C calls on a `handle`, which `teardown` stops and frees. `memory` allocates; `windows` registers.
"""
