"""What an audit returns."""

import os
from pathlib import Path

from conformance.report.audit_page import write_audit_page
from conformance.report.audit_text import as_text
from conformance.report.escape import plain
from conformance.results.audit import AuditRecord
from conformance.results.files import write_atomically


class Audit(AuditRecord):
    def assert_ok(self) -> None:
        """Raise AssertionError with the report, unless nothing raises, nothing is accused and the budget holds."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write audit.json and audit.html."""
        write_atomically(Path(folder, "audit.json"), self.model_dump_json(indent=1) + "\n")
        write_audit_page(self, Path(folder, "audit.html"))

    def __str__(self) -> str:
        return plain("\n".join(text for text, _ in as_text(self)))

    __repr__ = __str__
