"""From the messages of NCCL, CUDA, torch, launchers and this package, to causes and fixes.

`local` holds the rules for what goes wrong on one rank or machine, and `distributed` for what goes wrong between ranks.
"""

import re

from .distributed import DISTRIBUTED_RULES
from .local import LOCAL_RULES
from .rule import Rule

# Causes come before their consequences.
RULES = {rule.cause: rule for rule in (*LOCAL_RULES, *DISTRIBUTED_RULES)}


def advise(message: str) -> Rule | None:
    """Find the likely cause of one error message. Patterns that need other lines of the log are passed over.

    Args:
        message: The text of an error.

    Returns:
        The first rule that matches, or None.
    """
    for rule in RULES.values():
        for pattern in rule.patterns:
            if not pattern.requires and pattern.phrase in message and re.search(pattern.regex, message):
                return rule
    return None
