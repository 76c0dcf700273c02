"""Takes secrets, host names and addresses out of a report."""

import ipaddress
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile("TOKEN|PASSWORD|SECRET|KEY")
_MIN_SECRET_LENGTH = 4
_ADDRESS = re.compile(r"[0-9a-fA-F]*:[0-9a-fA-F:.]*[0-9a-fA-F]|\d+(?:\.\d+){3}")


def without_secrets(value: Any) -> Any:
    """Replaces this process's secrets and home folder, which only it knows."""
    hidden = {text: "<secret>" for name, text in os.environ.items() if _SECRET_NAME.search(name)}
    hidden[str(Path.home())] = "~"

    def clean(text: str) -> str:
        for secret in sorted(hidden, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, hidden[secret])
        return text

    return _map_strings(clean, value)


def without_hosts(value: Any, hosts: Sequence[str]) -> Any:
    """Numbers the hosts, and replaces each IP address."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(hosts))}
    names = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    host = re.compile(rf"(?<![\w-])(?:{names})(?![\w-])")

    def clean(text: str) -> str:
        return _ADDRESS.sub(_hide_address, host.sub(lambda m: f"<host {numbers[m[0]]}>", text))

    return _map_strings(clean, value)


def _hide_address(match: re.Match[str]) -> str:
    try:
        ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]  # Such as a PCI address.
    return "<address>"


def _map_strings(clean: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(clean, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(clean, each) for each in value]
    return clean(value) if isinstance(value, str) else value
