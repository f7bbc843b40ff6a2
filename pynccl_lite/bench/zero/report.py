"""The results of a study."""

import json
from dataclasses import dataclass
from typing import Any

from .checks import StudyCheck
from .settings import StudySettings
from .tables import Tables


@dataclass(frozen=True)
class StudyReport:
    """A whole study: how it was set up, what it measured, and whether that was as expected."""

    settings: StudySettings
    manifest: dict[str, Any]  # the versions, hardware and workload
    tables: Tables
    checks: list[StudyCheck]

    @property
    def failures(self) -> list[StudyCheck]:
        """The checks that failed."""
        return [check for check in self.checks if check.status == "failed"]

    def checks_as_json(self) -> dict[str, Any]:
        """Return "ok" and "checks", with which both manifest.json and the file of --json begin."""
        return {"ok": not self.failures, "checks": [check._asdict() for check in self.checks]}

    def as_json(self) -> Any:
        """Return the checks, manifest and tables, with None for NaN and infinity, which JSON lacks."""
        text = json.dumps(self.checks_as_json() | {"manifest": self.manifest, "tables": self.tables})
        return json.loads(text, parse_constant=lambda _: None)
