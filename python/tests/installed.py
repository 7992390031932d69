"""Using what the wheel has installed, as a user would."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

import oxccl

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).parent / "c"
PACKAGE = Path(oxccl.__file__).parent
SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = SCRIPTS / "oxccl"
NAMES = ["libnccl.so", "libnccl.so.2", "librccl.so", "librccl.so.1"]
ABI_VERSION = "23207"

needs_installation = pytest.mark.skipif(
    PACKAGE.is_relative_to(ROOT / "python") and not (PACKAGE / "bin").exists(),
    reason="the package was not installed by pip",
)


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "LD_LIBRARY_PATH")}
    ours = {"OXCCL_DEVICE": "cpu", "OXCCL_TIMEOUT": "60", "NCCL_SOCKET_IFNAME": "=lo"}
    ours["PATH"] = f"{SCRIPTS}:{kept['PATH']}"
    return kept | ours | {name: str(value) for name, value in variables.items()}


def run(*words, status=0, **variables):
    """Gives the output of a command that succeeds, and the complaint of one that should not."""
    ended = subprocess.run(words, env=environment(**variables), cwd="/", capture_output=True, text=True, timeout=300)
    assert ended.returncode == status, ended
    return (ended.stderr if status else ended.stdout).strip()


def install(prefix, scratch, **options):
    """Runs `package/install` on the wheel's own command and library."""
    built = scratch / "built"
    if not built.exists():
        built.mkdir()
        (built / "oxccl").symlink_to(PACKAGE / "bin/oxccl")
        (built / "libnccl.so").symlink_to(oxccl.get_library())
    return run(ROOT / "package/install", "--from", built, prefix, **options)
