"""Copies the measured tables into docs/benchmarks.md: python benchmarks/page.py [REPORTS]

The block under `<!-- hops 1 -->` becomes the first table of the part `hops`. `<!-- host -->` and `<!-- headlines -->`
stand above the host's description and the table that leads the page.
"""

import re
import sys
from pathlib import Path

from bench import PARTS

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADLINES = "| Measure | edgenet | The strongest baseline | Its figure |\n|---|---|---|---|\n"


def blocks_in(folder: Path) -> dict[str, str]:
    """By the words of their markers."""
    reports = {part: path.read_text().split("\n\n") for part in PARTS if (path := folder / f"{part}.md").exists()}
    hosts = {report[0] for report in reports.values()}
    if len(hosts) != 1:
        raise SystemExit(f"The reports in {folder} are from {len(hosts)} hosts, not one. Run `make bench` again.")
    rows = "".join(path.read_text() for part in PARTS if (path := folder / f"{part}.headlines").exists())
    found = {"host": hosts.pop(), "headlines": HEADLINES + rows.rstrip()}
    for part, report in reports.items():
        tables = (block for block in report if block.startswith("|"))
        found |= {f"{part} {number}": table for number, table in enumerate(tables, start=1)}
    return found


def filled(page: str, blocks: dict[str, str]) -> str:
    if missing := [name for name in re.findall(r"^<!-- (.+) -->$", page, re.MULTILINE) if name not in blocks]:
        raise SystemExit(f"No report has {', '.join(missing)}. Run those parts. The page stays as it was.")
    marked = re.compile(r"^(<!-- (.+) -->\n)(?:.+\n)*", re.MULTILINE)
    return marked.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n", page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(), blocks_in(Path(*sys.argv[1:] or ["out/bench"]))))
