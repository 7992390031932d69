"""Fine-tunes distilgpt2 on Gloo and on oxccl, compares the times, and fails unless the weights are equal bit for bit.

Other arguments go to finetune_distilgpt2.py, which says how the times are measured. There are two ranks, because with
more the backends add in different orders.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

SCRIPT = Path(__file__).with_name("finetune_distilgpt2.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ROWS = {"moving": "moving data", "waiting": "waiting for the slower rank", "step": "whole step, plain DDP"}


class Report(TypedDict):
    sha256: str
    seconds: dict[str, float]


def finetune(backend: str, arguments: list[str]) -> Report:
    print(f"== {backend}", flush=True)
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [*TORCHRUN, "--nproc-per-node=2", str(SCRIPT), *arguments, f"--backend={backend}", f"--json={path}"]
        if subprocess.run(command, env=environment).returncode != 0:
            sys.exit(f"the run on {backend} failed")
        report: Report = json.loads(path.read_text())
        return report


def main() -> None:
    _, arguments = argparse.ArgumentParser(description=__doc__).parse_known_args()
    gloo, oxccl = finetune("gloo", arguments), finetune("oxccl", arguments)

    print(f"\n{'ms a step':30}{'gloo':>10}{'oxccl':>10}{'gloo/oxccl':>12}")
    for name, label in ROWS.items():
        theirs, ours = gloo["seconds"][name], oxccl["seconds"][name]
        print(f"{label:30}{theirs * 1e3:10.1f}{ours * 1e3:10.1f}{theirs / ours:11.2f}x")
    if gloo["sha256"] != oxccl["sha256"]:
        sys.exit(f"the weights differ: sha256 {gloo['sha256']} on Gloo, {oxccl['sha256']} on oxccl")
    print(f"the weights are equal bit for bit: sha256 {oxccl['sha256']}")


if __name__ == "__main__":
    main()
