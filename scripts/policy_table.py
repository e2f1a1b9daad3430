"""Write the policy's numbers into the docs: python scripts/policy_table.py"""

import re
from pathlib import Path
from typing import get_type_hints

from conformance.report.escape import markdown_table
from conformance.spec import policy

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
_FIGURE = re.compile(r'\[[^]]*\](\([\w.]*#the-policy "(\w+)"\))')  # a link whose title names the number
_TABLE = re.compile(r"(<!-- generated: policy -->\n\n)(\|.*\n)*")


def figure(name: str) -> str:
    return f"{getattr(policy, name):,}"


def rewritten(page: str) -> str:
    reasons = {name: hint.__metadata__[0] for name, hint in get_type_hints(policy, include_extras=True).items()}
    table = markdown_table(
        [[name, figure(name), f"{why}."] for name, why in reasons.items()], ["Name", "Value", "Meaning"]
    )
    page = _FIGURE.sub(lambda link: f"[{figure(link[2])}]{link[1]}", page)
    return _TABLE.sub(lambda old: f"{old[1]}{table}\n", page)


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(rewritten(each.read_text(encoding="utf-8")), encoding="utf-8")
