"""The census as it stands in the manual."""

import re

from tests.support.ranks import ROOT

PAGE = ROOT / "docs/models.md"
TABLE = re.compile(r"(?<=<!-- census -->\n).*?(?=<!-- end -->)", re.DOTALL)


def with_table(page, rows):
    agreeing = sum(row.verdict == "agrees" for row in rows)
    lines = [f"Of {len(rows)} types, {agreeing} agree with stock.", ""]
    lines += ["| type | text | pictures | video | |", "| --- | --- | --- | --- | --- |"]
    for row in rows:
        marks = [row.verdict if row.verdict != "agrees" else "yes", *("yes" * own for own in (row.pictures, row.video))]
        lines.append(f"| `{row.name}` | {' | '.join(marks)} | {row.detail} |")
    return TABLE.sub(lambda _: "\n".join([*lines, ""]), page)
