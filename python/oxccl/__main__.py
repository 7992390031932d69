"""The ``oxccl`` command. The process becomes the program that is in the package."""

import os
import signal
import sys

from oxccl._paths import installed


def main() -> None:
    # Python ignores these, and the programs of `oxccl run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(installed("bin/oxccl"), ["oxccl", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"oxccl: cannot start the command: {error}")


if __name__ == "__main__":
    main()
