"""How the commands print trees, tables and figures. Users' text is never taken for markup."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_BIT_RATES = ((1e9, "Gb/s"), (1e6, "Mb/s"), (1e3, "kb/s"))


def console(min_width: int = 0) -> "Console":
    from rich.console import Console

    output = Console(markup=False, highlight=False, emoji=False)
    # In a pipe or a file, no cell is cut short.
    output.width = max(output.width, min_width) if output.is_terminal else 1000
    return output


def table(*headings: str) -> "Table":
    from rich.table import Table

    return Table(*headings, box=None, pad_edge=False)


def byte_size(nbytes: float) -> str:
    """In powers of 1024, as the flags take sizes."""
    power = min(4, max(0, round(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def bit_rate(bytes_per_second: float) -> str:
    """In the units in which links are sold."""
    bits = float(f"{8 * bytes_per_second:.3g}")
    scale, unit = next(each for each in _BIT_RATES if bits >= each[0] or each is _BIT_RATES[-1])
    return f"{bits / scale:,g} {unit}"
