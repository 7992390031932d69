"""Runs nccl-tests' binaries in each mode, and reads their tables."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launch import Command, Ended, Lane, Launcher, Verdict

REDUCING = ("all_reduce", "reduce_scatter", "reduce")
MOVING = ("all_gather", "broadcast", "alltoall", "gather", "scatter", "sendrecv", "alltoallv", "hypercube")
TYPES, OPERATORS = 12, 6

# These start from 1000 bytes, so that few counts are round.
TWO_SIZES = "-b 1000 -e 1M -f 1024"
FOUR_SIZES = "-b 1000 -e 32M -f 32"
COMMON = "-w 0 -n 1 -c 1 -r 1 -T 12"
# The first runs wait for oxccl to compile its kernels.
TIMEOUT_S = 120

# Open MPI only passes the id and the counts of wrong elements, and needs no network for that.
MPIRUN = (
    "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none "
    "--mca plm isolated --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
)

# Size, count, type, operator and root; then a time, two bandwidths and the wrong elements, out of place and in place.
ROW = re.compile(
    r"^ *\d+ +\d+ +(?P<type>\w+) +(?P<operator>[a-z]*) +-?\d+"
    r"( +\S+){3} +(?P<wrong>\S+)( +\S+){3} +(?P<wrong_in_place>\S+) *$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Mode:
    name: str
    flags: str
    tests: tuple[str, ...] = (*REDUCING, *MOVING)
    processes: bool = False

    def verdicts(self, launcher: Launcher) -> Iterator[Verdict]:
        folder, suffix = os.environ.get("NCCL_TESTS"), "_perf_mpi" if self.processes else "_perf"
        if not folder:
            yield Verdict("all", "skipped", "NCCL_TESTS is not set")
            return
        if self.processes and not (shutil.which("mpirun") and any(Path(folder).glob(f"*{suffix}"))):
            yield Verdict("all", "skipped", f"they need mpirun, and binaries named NAME{suffix}")
            return
        for test in self.tests:
            binary = Path(folder, test + suffix).resolve()
            yield self.judge(test, launcher.run([self.command(test, binary, launcher)], TIMEOUT_S))

    def command(self, test: str, binary: Path, launcher: Launcher) -> Command:
        flags = f"{self.flags} {COMMON}"
        if test == "hypercube":
            # Its steps depend on each other, and the group that one thread needs would make them all one.
            flags = re.sub(r"-g \d+", "-g 2", flags)
        if self.processes:
            rank = ["env", f"LD_PRELOAD={launcher.library}", "NCCL_TESTS_DEVICE=0", str(binary), *flags.split()]
            # Several mpiruns race to make and remove a shared folder.
            return Command([*MPIRUN.split(), *rank], {"TMPDIR": tempfile.mkdtemp(dir=launcher.scratch)})
        preload = f"{launcher.shared_object('one_gpu.c')}:{launcher.library}"
        # Replays need a hardware queue a rank. More queues slow a program's start, so only they get them.
        queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if "-G" in flags else {}
        return Command([binary, *flags.split()], {"LD_PRELOAD": preload, **queues})

    def judge(self, test: str, ended: Ended) -> Verdict:
        rows = list(ROW.finditer(ended.output))
        # In place, the tests that do not support it give no count.
        wrong = [row for row in rows if row["wrong"] != "0" or row["wrong_in_place"] not in ("0", "N/A")]
        cases = {(row["type"], row["operator"]) for row in rows}
        expected = (TYPES if "-d all" in self.flags else 1) * (OPERATORS if "-o all" in self.flags else 1)
        if wrong:
            return Verdict(test, "FAILED", f"{len(wrong)} rows are wrong, first: {' '.join(wrong[0][0].split())}")
        if ended.failure:
            causes = re.findall(
                r"NCCL WARN (?!ranks share).*|Test (?:CUDA failure|timeout).*|error while .*", ended.output
            )
            return Verdict(test, "FAILED", ": ".join([ended.failure, *causes[:1]]))
        if not re.search(r"NCCL version \S+oxccl", ended.output):
            return Verdict(test, "FAILED", "the communicator did not name oxccl as its library")
        if len(cases) != expected:
            return Verdict(test, "FAILED", f"it checked {len(cases)} pairs of type and operator, not {expected}")
        return Verdict(test, "passed", f"{len(rows)} rows")


# One thread drives most modes (-g). The tests synchronize the whole device between calls, which with a thread a rank
# (-t) on one GPU breaks a sibling's capture, and can wait for a kernel that waits for this very rank.
MODES = [
    Mode("reductions", f"-g 4 -d all -o all {TWO_SIZES}", REDUCING),
    Mode("types", f"-g 4 -d all {TWO_SIZES}", MOVING),
    Mode("graphs", f"-g 4 -G 2 {FOUR_SIZES}"),
    Mode("threads", f"-t 4 {FOUR_SIZES}", ("all_reduce", "all_gather", "broadcast")),
    Mode("registered", f"-g 3 -R 1 {FOUR_SIZES}"),
    Mode("windows", f"-g 4 -R 2 {FOUR_SIZES}"),
    Mode("window-reductions", f"-g 2 -R 2 -d all -o all {TWO_SIZES}", REDUCING),
    Mode("zero-cta", f"-g 3 -R 2 -x 2 -d bfloat16 {FOUR_SIZES}"),
    Mode("processes", FOUR_SIZES, processes=True),
    Mode("process-windows", f"-R 2 -G 2 {FOUR_SIZES}", ("all_reduce", "all_gather", "sendrecv"), processes=True),
    Mode("process-zero-cta", f"-R 2 -x 2 {FOUR_SIZES}", ("all_reduce", "alltoall"), processes=True),
]
LANES = [Lane(f"nccl-tests/{mode.name}", mode.verdicts) for mode in MODES]
