"""Takes secrets, host names and addresses out of a report."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile("TOKEN|PASSWORD|SECRET|KEY")
_MIN_SECRET_LENGTH = 4
_IPV4 = re.compile(r"\d+(?:\.\d+){3}")
_IPV6 = re.compile(r"(?:[0-9a-f]{0,4}:){7}[0-9a-f]+|[0-9a-f:]*::[0-9a-f:]*[0-9a-f](?!\w)", re.I)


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
    short_names = dict.fromkeys(name.partition(".")[0] for name in hosts)
    numbers = {name: number for number, name in enumerate(short_names)}
    names = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    host = re.compile(rf"(?<![\w.-])({names})(?:\.[\w-]+)*(?![\w-])")

    def clean(text: str) -> str:
        text = _IPV6.sub("<address>", _IPV4.sub("<address>", text))
        return host.sub(lambda match: f"<host {numbers[match[1]]}>", text)

    return _map_strings(clean, value)


def _map_strings(clean: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(clean, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(clean, each) for each in value]
    return clean(value) if isinstance(value, str) else value
