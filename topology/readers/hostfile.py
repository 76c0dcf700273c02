"""Hostfiles: Open MPI's and DeepSpeed's `name slots=8`, and MPICH's `name:8`."""

import re
from typing import NamedTuple

from hetccl.engine.vendor_names import VENDOR_NAMES
from hetccl.topology.fleet import Fleet, Host
from hetccl.topology.readers.source import MAX_LINES, Source, SourceValue

_SLOTS = ("slots", "cpu", "count")
_MAX_SLOTS = ("max_slots", "max-slots", "slots_max", "slots-max")
_USER = ("user", "username", "user_name", "user-name")
_IGNORED = ("ifhn", "binding", "boards", "sockets", "cores")
_KEYS = (*_SLOTS, *_MAX_SLOTS, "vendor", "type", *_USER, "port", "python", *_IGNORED)
# An IPv6 address has more than one colon, and so matches as `bare`.
_HOST = re.compile(r"(?:(?P<user>[^@]*)@)?(?:(?P<name>[^:]*):(?P<slots>[^:]*)|(?P<bare>.*))")


class Login(NamedTuple):
    """How `hetccl run` gets onto a host. Each part is empty unless the file gives it."""

    user: str = ""
    port: str = ""
    python: str = ""


def read(source: Source, logins: dict[str, Login]) -> Fleet:
    """Reads a hostfile, and adds to `logins`.

    A host that is listed again gains one slot, or as many as the line says.
    """
    hosts: dict[str, Host] = {}
    settings: dict[tuple[str | None, ...], tuple[int | None, str, Login | None]] = {}
    for line in source.lines():
        first, *rest = line.text.split(maxsplit=1)
        match = _HOST.fullmatch(first)
        assert match
        key = match["user"], match["slots"], *rest
        if key not in settings:  # Most lines of a long file differ only in their names.
            settings[key] = _parse_settings(
                line, match["user"] or "", match["slots"], "".join(rest)
            )
        count, vendor, login = settings[key]
        names = line.hosts(match["name"] or match["bare"] or "")
        if not names:
            raise line.error("the line names no host; write it like `n1 slots=8`")
        if login:
            logins.update(dict.fromkeys(names, login))
        for name in names:
            new = Host(name, (), vendor, count)
            hosts[name] = _merge_repeated(line, hosts[name], new) if name in hosts else new
        if len(settings) > MAX_LINES:
            raise line.error(f"over {MAX_LINES:,} lines differ in more than their names; use fewer")
    return Fleet((), tuple(hosts.values()))


def _merge_repeated(line: SourceValue, old: Host, new: Host) -> Host:
    if old.vendor and new.vendor not in ("", old.vendor):
        raise line.error(f"{old.name} was {old.vendor} above; give a host one vendor")
    slots = (1 if old.devices is None else old.devices) + (
        1 if new.devices is None else new.devices
    )
    return Host(old.name, (), old.vendor or new.vendor, slots)


def _parse_settings(
    line: SourceValue, user: str, slots: str | None, rest: str
) -> tuple[int | None, str, Login | None]:
    """Returns a line's number of slots if it gives one, its vendor, and its login."""
    keys = line.fields(line.of(rest).pairs(), others=_KEYS)
    counts = [line.of(slots)] if slots is not None else []
    counts += (keys[key] for key in (*_SLOTS, *_MAX_SLOTS) if key in keys)
    texts = {key: value.text for key, value in keys.items()}
    label = texts.get("type", "").lower()  # Other launchers put a model or any label there.
    vendor = label if label in VENDOR_NAMES else ""
    if "vendor" in keys:
        vendor = keys["vendor"].choice(VENDOR_NAMES)
    user = next((texts[key] for key in _USER if key in texts), user)
    login = Login(user, texts.get("port", ""), texts.get("python", ""))
    return counts[0].integer() if counts else None, vendor, login if any(login) else None
