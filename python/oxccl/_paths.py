"""Where the package keeps what C programs need."""

from pathlib import Path


def get_prefix() -> str:
    """The folder that holds ``lib`` and ``include``, for ``CMAKE_PREFIX_PATH``."""
    return str(installed("lib").parent)


def get_library() -> str:
    """The path of ``libnccl.so``."""
    return str(installed("lib/libnccl.so"))


def get_include() -> str:
    """The folder that holds ``nccl.h`` and ``oxccl.h``."""
    return str(installed("include"))


def installed(name: str) -> Path:
    path = Path(__file__).absolute().parent / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: maturin alone builds only the extension, so use `pip install .`")
    return path
