"""Launches the Python programs, and reads what `parts` prints for each rank."""

import importlib.util
import re
import socket
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from launch import HERE, Command, Lane, Launcher, Verdict

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Client:
    name: str
    package: str
    program: str
    processes: int = 2
    parts: tuple[str, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    library_variable: str = "LD_PRELOAD"

    def verdicts(self, launcher: Launcher) -> Iterator[Verdict]:
        if not importlib.util.find_spec(self.package):
            yield Verdict("all", "skipped", f"this Python has no {self.package}")
            return
        parts = list(self.parts)
        while True:
            ended = launcher.run(self.commands(launcher, parts))
            plan = re.search(r"^parts: (.*)$", ended.output, re.MULTILINE)
            if not plan:
                last_line = ended.output.strip().rpartition("\n")[2]
                yield Verdict(", ".join(parts) or "all", "FAILED", f"{ended.failure} before the set-up: {last_line}")
                return
            parts, wrong = plan[1].split(), False
            while parts and (verdict := self.judge(parts[0], ended.output)):
                yield verdict
                wrong |= verdict.outcome == "FAILED"
                del parts[0]
            if not parts:
                if ended.failure and not wrong:
                    yield Verdict("exit", "FAILED", ended.failure)
                return
            broken = parts.pop(0)
            cause = re.search(rf"rank \d+ {broken} raised: (.*)|Timeout \(.*\)!", ended.output)
            yield Verdict(broken, "FAILED", (cause[1] or "it hung") if cause else ended.failure or "it did not finish")
            # The ranks are out of step, and a stream may be held, so the other parts get new processes.
            parts = parts[:-1]
            if broken == "set_up" or not parts:
                return

    def judge(self, part: str, output: str) -> Verdict | None:
        """None unless every rank got to the part's end."""
        reports = re.findall(rf"rank \d+ {part} (passed|FAILED)(?:: (.*))?", output)
        if len(reports) < self.processes:
            return None
        causes = [detail for outcome, detail in reports if outcome == "FAILED"]
        return Verdict(part, "FAILED", causes[0]) if causes else Verdict(part, "passed", reports[0][1])

    def commands(self, launcher: Launcher, parts: list[str]) -> list[Command]:
        port, program = str(free_port()), [str(HERE / self.program), *parts]
        environment = {**self.settings, self.library_variable: str(launcher.library)}
        if self.package == "torch":
            torchrun = f"-m torch.distributed.run --nproc-per-node {self.processes} --master-addr {LOOPBACK}".split()
            environment["POOL_ALLOCATOR"] = str(launcher.shared_object("pool_allocator.c"))
            return [Command([sys.executable, *torchrun, "--master-port", port, *program], environment)]
        environment |= {"WORLD_SIZE": str(self.processes), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
        return [Command([sys.executable, *program], {**environment, "RANK": str(it)}) for it in range(self.processes)]


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


NON_BLOCKING = {"TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# By default JAX takes three quarters of the GPU's memory, and may fall back to the CPU.
JAX_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": ".05", "JAX_PLATFORMS": "cuda"}
CLIENTS = [
    Client("torch/blocking", "torch", "torch_nccl.py"),
    Client("torch/non-blocking", "torch", "torch_nccl.py", 2, ("ddp", "all_to_all", "p2p", "groups"), NON_BLOCKING),
    Client("torch/shrink", "torch", "torch_shrink.py", 4),
    Client("torch/segments", "torch", "torch_segments.py", settings=EXPANDABLE),
    Client("cupy/binding", "cupy", "cupy_binding.py", 1, settings={"CUDA_DEVICE_MAX_CONNECTIONS": "32"}),
    Client("cupy/distributed", "cupy", "cupy_distributed.py"),
    Client("vllm", "vllm", "vllm_wrapper.py", library_variable="VLLM_NCCL_SO_PATH"),
    Client("jax", "jax", "jax_collectives.py", settings=JAX_SETTINGS),
]
LANES = [Lane(client.name, client.verdicts) for client in CLIENTS]
