"""The build back end: maturin's, with what `package/install` installs added to the wheel's package."""

import base64
import csv
import hashlib
import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

from forwarder import forwarder

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

HERE = Path(__file__).resolve().parent
Settings = Mapping[str, Any] | None

# Without these hooks, pip would build a whole wheel only to read its requirements.
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with tempfile.TemporaryDirectory() as prefix:
        with _installing_into(Path(prefix)):
            name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
        # The wheel's lib holds no other library, so it needs no private folder of links.
        shutil.rmtree(Path(prefix, "lib/oxccl"))
        _add_to_package(Path(wheel_directory, name), Path(prefix))
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _installing_into(HERE.parent / "python/oxccl"):
        name: str = maturin.build_editable(wheel_directory, config_settings, metadata_directory)
    return name


@contextmanager
def _installing_into(prefix: Path) -> Iterator[None]:
    """While this lasts, maturin's build also makes the command and libnccl.so. They are installed at its end."""
    with tempfile.TemporaryDirectory() as built:
        cargo, real_cargo = Path(built, "cargo"), os.environ.get("CARGO", "cargo")
        words = [sys.executable, str(HERE / "cargo.py"), real_cargo, built]
        cargo.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        cargo.chmod(0o700)
        os.environ["CARGO"] = str(cargo)
        try:
            yield
        finally:
            os.environ["CARGO"] = real_cargo
        install = ["sh", str(HERE / "install"), "--from", built, str(prefix)]
        subprocess.run(install, env={**os.environ, "DESTDIR": ""}, stdout=subprocess.DEVNULL, check=True)


def _add_to_package(wheel: Path, prefix: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = {entry.filename: (entry, archive.read(entry)) for entry in archive.infolist() if not entry.is_dir()}
    record, _ = files.pop(next(name for name in files if name.endswith(".dist-info/RECORD")))

    for path in filter(Path.is_file, prefix.rglob("*")):
        entry = zipfile.ZipInfo(f"oxccl/{path.relative_to(prefix)}", record.date_time)
        entry.external_attr = path.stat().st_mode << 16
        files[entry.filename] = entry, forwarder(path.name, path.resolve()) if path.is_symlink() else path.read_bytes()

    listing = io.StringIO()
    rows = csv.writer(listing, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in sorted(files, key=lambda name: (".dist-info/" in name, name)):
            entry, content = files[name]
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            rows.writerow([name, f"sha256={digest}", len(content)])
        rows.writerow([record.filename, "", ""])
        archive.writestr(record, listing.getvalue(), zipfile.ZIP_DEFLATED)
