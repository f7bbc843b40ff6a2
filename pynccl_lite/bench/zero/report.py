"""The results of a study."""

import json
from dataclasses import dataclass
from typing import Any

from .checks import Check
from .plan import Plan
from .tables import Tables


@dataclass(frozen=True)
class Report:
    plan: Plan
    manifest: dict[str, Any]
    tables: Tables
    checks: list[Check]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def verdict(self) -> dict[str, Any]:
        return {"ok": not self.failures, "checks": [check._asdict() for check in self.checks]}

    def as_json(self) -> Any:
        text = json.dumps(self.verdict | {"manifest": self.manifest, "tables": self.tables})
        return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
