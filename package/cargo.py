"""Stands in for Cargo under maturin, which builds one crate only.

    cargo.py CARGO FOLDER ARGUMENT...

Asked for the extension, it has CARGO build the command and libnccl.so too, and copies them to FOLDER. They get the
target, profile and linker that maturin chose, so they run wherever the extension does, and each crate is compiled once.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# With the extension among them, the dependencies have the same features as in maturin's build.
PACKAGES = ["-p", "oxccl-cli", "-p", "oxccl-nccl", "-p", "oxccl-python", "--features", "oxccl-python/extension"]
SWITCHES = ["--release", "--locked", "--frozen", "--offline", "--quiet"]
OPTIONS = ["--manifest-path", "--profile", "--target", "--target-dir", "--jobs", "--config"]


def shared_flags(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in OPTIONS:
        parser.add_argument(option, dest=option, action="append", default=[])
    options, rest = parser.parse_known_args(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    flags = [f"{option}={value}" for option, values in vars(options).items() for value in values]
    return flags + [word for word in rest if word in SWITCHES]


def main(cargo: str, folder: str, *arguments: str) -> None:
    os.environ["CARGO"] = cargo
    if arguments[:1] == ("rustc",):
        command = [cargo, "build", *PACKAGES, "--message-format=json-render-diagnostics"]
        build = subprocess.run(command + shared_flags(list(arguments)), stdout=subprocess.PIPE, text=True)
        if build.returncode:
            sys.exit(build.returncode)
        extension = None
        for line in build.stdout.splitlines():
            for file in map(Path, json.loads(line).get("filenames", []) if line.startswith("{") else []):
                if file.name in ("oxccl", "libnccl.so"):
                    shutil.copy(file, folder)
                elif file.name == "liboxccl_python.so" and "--" not in arguments:
                    # Built alone, it would get other flags for link-time optimisation, and so would all its crates.
                    extension = line
        if extension:
            return print(extension)
    # Flags for the compiler, after `--`, need the `cargo rustc` that maturin asked for.
    os.execvp(cargo, [cargo, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
