"""The census as it stands in the manual."""

import re

from tests.support.ranks import ROOT

PAGE = ROOT / "docs/models.md"
TABLE = re.compile(r"(?<=<!-- census -->\n).*?(?=<!-- end -->)", re.DOTALL)


def with_table(page, rows):
    agreeing = sum(row.verdict == "agrees" for row in rows)
    with_pictures = sum(row.pictures for row in rows)
    lines = [f"Of {len(rows)} types, {agreeing} agree with stock on text, and {with_pictures} on pictures too.", ""]
    lines += ["| type | text | pictures | video | |", "| --- | --- | --- | --- | --- |"]
    for row in rows:
        marks = ["yes", "yes" if row.pictures else "refused", "yes" * row.video]
        marks = marks if row.verdict == "agrees" else [row.verdict, "", ""]
        lines.append(f"| `{row.name}` | {' | '.join(marks)} | {row.detail} |")
    return TABLE.sub(lambda _: "\n".join([*lines, ""]), page)
