"""Sending weights between ranks, in place.

`broadcast.py` copies one rank's tensors, which `manifest.py` checks. `sync.py` goes between any two layouts: each rank
takes an `inventory`, `matching` pairs the senders' tensors with the receivers', `schedule` divides them into rounds,
and `transfer` runs those. Both calls use `tensors.py` and `shards.py` to read a module or a mapping, and
`mismatch.py` to refuse.
"""

from .broadcast import broadcast_weights
from .sync import sync_weights

__all__ = ["broadcast_weights", "sync_weights"]
