"""python -m tests.census [TYPE ...] shows how each type fares. With none, it also rewrites the manual's table."""

import sys
import tempfile
from pathlib import Path

from tests.census import survey, table

with tempfile.TemporaryDirectory() as folder:
    rows = survey.take(Path(folder), sys.argv[1:])
for row in rows:
    print(f"{row.name:<26}{row.verdict:<10}{row.detail}")
if not sys.argv[1:]:
    table.PAGE.write_text(table.with_table(table.PAGE.read_text(), rows))
