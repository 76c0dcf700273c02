"""The comparison's tables, as docs/benchmarks.md has them."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from harness.figures import spread

SIZES = {
    name: int(name.rstrip("KMG")) << 10 * ("KMG".find(name[-1]) + 1)
    for name in ("8", "1K", "16K", "64K", "256K", "1M", "4M", "16M", "128M", "1G")
}


class Figure(NamedTuple):
    part: str
    collective: str
    dtype: str
    nbytes: int
    seconds: dict[str, list[float]]
    """By library, a call's time in each round."""

    def speedups(self, peer: str) -> list[float]:
        """Returns each round's speed-up of hetccl over the peer, or [] if a side is missing."""
        if not {"hetccl", peer} <= self.seconds.keys():
            return []
        return [b / a for a, b in zip(self.seconds["hetccl"], self.seconds[peer], strict=True)]


def size_name(nbytes: int) -> str:
    power = min(3, (nbytes.bit_length() - 1) // 10)
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    if lines := [f"| {' | '.join(row)} |" for row in rows]:
        yield from (f"\n{title}\n", f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines)


def _case_name(figure: Figure) -> str:
    name = f"{figure.collective}, {figure.dtype}, {size_name(figure.nbytes)}"
    return f"{name}, TCP" if figure.part == "tcp" else name


def _worst_cases(figures: Sequence[Figure]) -> Iterator[list[str]]:
    """For each collective, the case in which hetccl does worst beside Gloo."""
    for collective in dict.fromkeys(figure.collective for figure in figures):
        own = (figure for figure in figures if figure.collective == collective)
        if ratios := {_case_name(f): each for f in own if (each := f.speedups("Gloo"))}:
            worst = min(ratios, key=lambda case: median(ratios[case]))
            yield [worst, spread(ratios[worst])]


def _times(title: str, figures: Sequence[Figure]) -> Iterator[str]:
    def cell(seconds: Sequence[float]) -> str:
        if not seconds:
            return ""
        digits = 1 if median(seconds) < 1e-4 else 0
        return spread([each * 1e6 for each in seconds], digits)

    names = [*{name: None for figure in figures for name in figure.seconds}]
    rows = ([size_name(f.nbytes), *(cell(f.seconds.get(n, ())) for n in names)] for f in figures)
    return _table(f"{title}, us", ["Size", *names], rows)


def report(figures: Sequence[Figure]) -> Iterator[str]:
    head = ["Case", "Times as fast as Gloo"]
    yield from _table("Each collective's least favourable case", head, _worst_cases(figures))
    for part, title in {
        "host": "fp32 all-reduce, two `cpu` ranks on one host",
        "tcp": "fp32 all-reduce, two islands of one rank over unshaped TCP",
        "crowded": "fp32 all-reduce, 2+2 `cpu` ranks",
        "enqueue": "Host time to enqueue an fp32 all-reduce",
    }.items():
        wanted = (part, "all_reduce", "float32")
        yield from _times(title, [f for f in figures if (f.part, f.collective, f.dtype) == wanted])
