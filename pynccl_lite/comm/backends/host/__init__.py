"""The backend for host memory, between the ranks of one machine: `sockets` carry the bytes, and `reduce` adds them."""
