"""From the messages of NCCL, CUDA, torch, launchers and this package, to causes and fixes.

`faults` holds the rules for what goes wrong on one rank or machine, and `fallout` for what ranks do to each other.
"""

import re

from .fallout import FALLOUT
from .faults import FAULTS
from .rule import Rule

# Causes come before their consequences.
RULES = {rule.cause: rule for rule in (*FAULTS, *FALLOUT)}


def advise(message: str) -> Rule | None:
    """The first rule that one message is enough for."""
    for rule in RULES.values():
        for sign in rule.signs:
            if not sign.given and sign.phrase in message and re.search(sign.pattern, message):
                return rule
    return None
