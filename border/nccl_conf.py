"""NCCL's settings, from where NCCL takes them: the environment, and then its files."""

import os
from pathlib import Path

SYSTEM_FOLDER = Path("/etc")
_MAX_BYTES = 1 << 20


def variables() -> dict[str, str]:
    """Return the `NCCL_*` settings that are not empty. Of two values, the first one wins."""
    found = {name: text for name, text in os.environ.items() if name.startswith("NCCL_")}
    for file in _files():
        for line in _read(file).splitlines():
            name, equals, text = line.partition("=")
            if equals and name.strip().startswith("NCCL_"):
                found.setdefault(name.strip(), text)
    return {name: text.strip() for name, text in found.items() if text.strip()}


def _files() -> list[Path]:
    """The user's files, and then the system's. RCCL's have another name."""
    names = ("nccl.conf", "rccl.conf")
    named = os.environ.get("NCCL_CONF_FILE")
    own = [named] if named else [os.path.expanduser(f"~/.{name}") for name in names]
    return [*map(Path, own), *(SYSTEM_FOLDER / name for name in names)]


def _read(file: Path) -> str:
    """As in NCCL, a file that cannot be read is passed over."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(_MAX_BYTES)
    except OSError:
        return ""
