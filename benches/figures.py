"""What the drivers share: places, sizes, and the harnesses' output."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

BENCHES = Path(__file__).resolve().parent
ROOT = BENCHES.parent
BUILD = ROOT / "target" / "benches"
RELEASE_LIBRARY = ROOT / "target" / "release" / "libnccl.so"

UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10}


@dataclass
class Figures:
    """One run of a harness, which prints lines of name=number. Those of a size start with bytes=."""

    overall: dict[str, float] = field(default_factory=dict)
    by_size: dict[int, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def parse(cls, output: str) -> "Figures":
        figures = cls()
        for line in output.splitlines():
            try:
                values = {name: float(value) for name, value in (word.split("=") for word in line.split())}
            except ValueError:
                continue  # A library's own logging.
            if "bytes" in values:
                figures.by_size.setdefault(int(values.pop("bytes")), {}).update(values)
            else:
                figures.overall.update(values)
        return figures


def numbers(text: str) -> list[int]:
    """Reads a list such as 8,4K,16M."""
    return [int(word[:-1]) * UNITS[word[-1]] if word[-1:] in UNITS else int(word) for word in text.upper().split(",")]


def size_name(size: int) -> str:
    return next((f"{size // unit}{suffix}" for suffix, unit in UNITS.items() if size % unit == 0), str(size))


def write_json(path: Path, document: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, **document}, indent=1) + "\n")
