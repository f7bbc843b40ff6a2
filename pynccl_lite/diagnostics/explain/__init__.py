"""From logs and call records to causes, each with its lines and a fix.

`reading` turns a file into blocks of text. In each, `sieve` tells which wordings may be there and `search` finds them,
`trace` and `calls` compare NCCL's trace, and `silence` watches for a log that just stops. `records` reads our own call
records. `inquiry` holds all that together, and ranks the causes.
"""

from .finding import Finding, printable
from .inquiry import Explanation, explain_files, explain_text

__all__ = ["Explanation", "Finding", "explain_files", "explain_text", "printable"]
