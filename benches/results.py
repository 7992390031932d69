"""What one part of a run found. Each is a JSON file, from which the tables and the plots are made."""

import json
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 2


class CannotRun(Exception):
    """This machine lacks something that a part needs."""


class Point(NamedTuple):
    """Two times in microseconds, from one run."""

    size: int
    ours: float
    theirs: float
    peer: str

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


Series = list[Point]


@dataclass
class Result:
    part: str
    machine: str
    command: str
    peers: list[str] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)
    # What was left out or failed, and why.
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False

    def between(self, name: str, least: int = 0, most: float = math.inf) -> Series:
        return [point for point in self.series.get(name, []) if least <= point.size <= most]

    def save(self, folder: Path) -> None:
        """One line a series."""
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        series = ",\n".join(f"  {json.dumps(name)}: {json.dumps(it)}" for name, it in document.pop("series").items())
        fields = "".join(f" {json.dumps(name)}: {json.dumps(value)},\n" for name, value in document.items())
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.part}.json").write_text(f'{{\n{fields} "series": {{\n{series}\n }}\n}}\n')

    @classmethod
    def load(cls, path: Path) -> "Result":
        try:
            document = json.loads(path.read_text())
            if document.pop("format_version") != FORMAT_VERSION:
                raise ValueError(f"its format_version is not {FORMAT_VERSION}")
            series = {name: [Point(*point) for point in it] for name, it in document.pop("series").items()}
            return cls(**document, series=series)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OSError(f"{path} is no result of benches/run: {error}") from None


def pair(rows: Mapping[int, Mapping[str, float]], ours: str, theirs: str, peer: str) -> Series:
    """The sizes that have both figures."""
    return [Point(size, row[ours], row[theirs], peer) for size, row in rows.items() if ours in row and theirs in row]


def toughest(runs: Iterable[Series]) -> Series:
    """At each size, the run in which the peer did best against oxccl. The machine's speed differs between runs."""
    best: dict[int, Point] = {}
    for point in (point for run in runs for point in run):
        best[point.size] = min(point, best.get(point.size, point), key=lambda it: it.speedup)
    return sorted(best.values())


def mean(series: Series) -> float:
    return statistics.geometric_mean(point.speedup for point in series)


def worst(series: Series) -> Point:
    return min(series, key=lambda point: point.speedup)
