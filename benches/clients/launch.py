"""Starts programs under a deadline, and keeps what they print."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TextIO

HERE = Path(__file__).resolve().parent
# How long a rank may outlive a failed peer, to print its own side of the failure.
GRACE_S = 2


@dataclass(frozen=True)
class Verdict:
    part: str
    outcome: Literal["passed", "skipped", "FAILED"]
    detail: str = ""


@dataclass(frozen=True)
class Lane:
    """Parts that run one after another. Lanes run side by side, so a hang delays only its own."""

    name: str
    verdicts: Callable[["Launcher"], Iterator[Verdict]]


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.environment.items()), *map(str, self.words)])


@dataclass(frozen=True)
class Ended:
    output: str
    failure: str | None


class Launcher:
    def __init__(self, library: Path, scratch: Path, log: TextIO, budget_s: float) -> None:
        self.library, self.scratch, self.log = library, scratch, log
        self.deadline = time.monotonic() + budget_s
        self.log_lock = threading.Lock()

    def stop(self) -> None:
        self.deadline = 0

    def shared_object(self, source: str) -> Path:
        return self.scratch / f"{Path(source).stem}.so"

    def compile(self, source: str, *links: str | Path) -> None:
        compiler = os.environ.get("CC", "gcc")
        words: list[str | Path] = [compiler, "-shared", "-fPIC", HERE / source, "-o", self.shared_object(source)]
        subprocess.run([*words, *links], check=True)

    def run(self, commands: Sequence[Command], timeout_s: float = float("inf")) -> Ended:
        """Runs the commands together, as the ranks of one job."""
        start = time.monotonic()
        if start >= self.deadline:
            return Ended("", "not run: the time budget is spent")
        # A file, since a stray child would hold a pipe open.
        with tempfile.TemporaryFile("a+", errors="replace") as output:
            with contextlib.ExitStack() as stack:
                processes = [stack.enter_context(started(command, output.fileno())) for command in commands]
                failure = self.wait(processes, start + timeout_s)
            output.seek(0)
            ended = Ended(output.read(), failure)
        with self.log_lock:
            heading = f"== {failure or 'exit status 0'}, {time.monotonic() - start:.1f} s"
            print(heading, *commands, ended.output, sep="\n", file=self.log, flush=True)
        return ended

    def wait(self, processes: list[subprocess.Popen[bytes]], limit: float) -> str | None:
        failure = None
        while True:
            statuses, now = [process.poll() for process in processes], time.monotonic()
            if not failure and any(statuses):
                failure, limit = f"exit status {next(filter(None, statuses))}", min(limit, now + GRACE_S)
            if None not in statuses:
                return failure
            if now >= min(limit, self.deadline):
                return failure or ("timed out" if now >= limit else "ended: the time budget is spent")
            time.sleep(0.02)


@contextlib.contextmanager
def started(command: Command, output: int) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**os.environ, **command.environment}
    process = subprocess.Popen(
        command.words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        yield process
    finally:
        # torchrun and mpirun put their ranks in other process groups, so they must get the chance to end them.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S + 1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
