"""Putting results into the manual. What they do not bear on stays as it is."""

import re
from collections.abc import Mapping
from pathlib import Path

import plot
import tables
import targets
from figures import ROOT
from results import Result

PAGE, README, FIGURES = ROOT / "docs" / "performance.md", ROOT / "README.md", ROOT / "docs" / "figures"


def save(result: Result, folder: Path) -> None:
    result.save(folder)
    for name, picture in plot.plots(result).items():
        (folder / name).write_text(picture)


def publish(results: Mapping[str, Result]) -> None:
    """A part's block lies between two comments with its name, and a target's row is known by its first cell."""
    page, readme = PAGE.read_text(), README.read_text()
    for part, result in results.items():
        start, end = f"<!-- {part} -->\n", f"<!-- /{part} -->"
        if start not in page or end not in page:
            raise OSError(f"{PAGE} lacks the comments {start.strip()} and {end}")
        pictures = "".join(f"![Speedup by size](figures/{name})\n\n" for name in plot.plots(result))
        block = f"{pictures}{tables.markdown(result)}\n\n"
        page = page.partition(start)[0] + start + block + end + page.partition(end)[2]
    for cells in targets.rows(results):
        old = re.compile(rf"^\| {re.escape(cells[0])} \|.*$", re.MULTILINE)
        page, readme = (old.sub(tables.row(cells).replace("\\", r"\\"), text) for text in (page, readme))
    for result in results.values():
        save(result, FIGURES)
    PAGE.write_text(page)
    README.write_text(readme)
