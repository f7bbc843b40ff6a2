"""Noticing that a communicator has failed, and finding out whose fault it is.

`record` keeps the calls, and `watchdog` times them on the GPU. Each rank's `liaison` talks to the `hub` on rank 0,
which has `blame` compare the records and settles a `recovery`. `health` holds the outcome and acts on it.
"""
