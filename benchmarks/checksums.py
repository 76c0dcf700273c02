"""Times an all-reduce over TCP with and without the check of each frame. Needs root."""

import statistics

from harness.figures import MIB, REPEATS, spread
from harness.hosts import cable, hosts, lay_rails
from harness.torch_jobs import Groups, checked, run_job, timed

_NBYTES = 32 * MIB
_CALLS = 4


def _seconds(groups: Groups) -> float:
    return timed(checked("all_reduce", _NBYTES, groups["hetccl"]), _CALLS)


def main() -> None:
    print(f"\nfp32 all-reduce of {_NBYTES // MIB} MiB between two emulated devices\n")
    print("| Link | Checked, ms | Unchecked, ms | Ratio |\n|---|---|---|---|")
    for mbit in (1000, 5000, None):
        times: dict[str, list[float]] = {"1": [], "0": []}
        with hosts(2) as pair:
            if mbit:
                lay_rails(pair, [mbit])
            else:
                cable(pair[0], "rail0", pair[1], "rail0", ("10.77.0.1/24", "10.77.0.2/24"))
            for setting in [*times] * REPEATS:
                seconds, _ = run_job("nvidia,amd", _seconds, pair, HETCCL_CHECKSUMS=setting)
                times[setting].append(1e3 * seconds)
        with_check, without = map(statistics.median, times.values())
        cells = " | ".join(spread(each, 1) for each in times.values())
        print(
            f"| {f'{mbit} Mb/s' if mbit else 'Unshaped'} | {cells} | {with_check / without:.3f} |"
        )


if __name__ == "__main__":
    main()
