"""From logs and call records to causes, each with its lines and a fix.

`analyzer` drives the other files, and ranks the causes:

- `reading` cuts a file into blocks of UTF-8.
- `prefilter` tells which phrases a block may hold, and `matcher` finds the rules' patterns in it.
- `trace` parses the calls that NCCL has logged, and `rank_trace` finds the first on which ranks differ.
- `p2p_hang` notices a log that just stops.
- `records` reads and compares our own call records.
"""

from .analyzer import Explanation, explain_files, explain_text
from .finding import Finding, printable

__all__ = ["Explanation", "Finding", "explain_files", "explain_text", "printable"]
