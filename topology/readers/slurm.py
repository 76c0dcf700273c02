"""Slurm's topology.conf and topology.yaml, which hold trees, blocks, rings and toruses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hetccl.topology import hostlists
from hetccl.topology.fleet import BLOCK, Domain, Fleet, Host, Level, merge, switch_level
from hetccl.topology.readers.source import MAX_LEVELS, MAX_LINES, Source, SourceValue

_MAX_INCLUDES = 64
_RING, _TORUS = "ring", "torus"
_INCLUDE = re.compile(r"include\s+(.+)", re.IGNORECASE)


class _Entry(NamedTuple):
    """A switch, a block, a ring or a torus."""

    at: SourceValue
    name: str
    nodes: list[str]
    children: list[str]


def read_conf(source: Source) -> Fleet:
    switches, blocks, rings = [], [], []
    sizes: list[SourceValue] = []
    for count, line in enumerate(_lines(source, [])):
        if count == MAX_LINES:
            raise line.error(f"the file passes the limit of {MAX_LINES:,} lines; use host ranges")
        pairs = line.pairs()
        keys = {key.text.lower() for key, _ in pairs}
        if "blocksizes" in keys:
            listed = line.fields(pairs, "blocksizes")["blocksizes"]
            sizes = [listed.of(size) for size in listed.text.split(",")]
        elif "blockname" in keys:
            blocks.append(_entry(line.fields(pairs, "blockname", others=("nodes",)), "blockname"))
        elif "ringname" in keys:
            rings.append(_entry(line.fields(pairs, "ringname", others=("nodes",)), "ringname"))
        else:
            fields = line.fields(pairs, "switchname", others=("nodes", "switches", "linkspeed"))
            switches.append(_entry(fields, "switchname", "switches"))
    return merge([_tree(switches), _blocks(blocks, sizes), _one_level(_RING, rings)])


def _lines(source: Source, included: list[Path]) -> Iterator[SourceValue]:
    for line in source.lines():
        include = _INCLUDE.fullmatch(line.text)
        if not include:
            yield line
            continue
        file = Path(source.name).parent / include[1]
        included.append(file)
        if not file.is_file():
            raise line.error(f"there is no file {file} to include")
        if len(included) > _MAX_INCLUDES:
            raise line.error(f"over {_MAX_INCLUDES} files are included; does one include itself?")
        inner = Source(file)
        inner.name_counts = source.name_counts
        yield from _lines(inner, included)


def read_yaml(document: SourceValue) -> Fleet:
    """Reads topology.yaml. Of each kind of topology, a host takes the default or else the first."""
    kinds = {"tree": _yaml_tree, BLOCK: _yaml_blocks, _RING: _yaml_rings, "torus3d": _yaml_toruses}
    known = (*kinds, "flat", "cluster_default", "enable_one_node_select")
    topologies = [entry.keys("topology", others=known) for entry in document.items()]
    topologies.sort(
        key=lambda keys: not ("cluster_default" in keys and keys["cluster_default"].flag())
    )
    fleets = []
    for kind, read in kinds.items():
        seen: set[str] = set()
        for keys in (keys for keys in topologies if kind in keys):
            # Another topology may use the same names for other switches.
            fleet = read(keys[kind], keys["topology"].name() + ":" if seen else "")
            fleets.append(replace(fleet, hosts=tuple(h for h in fleet.hosts if h.name not in seen)))
            seen.update(host.name for host in fleet.hosts)
    return merge(fleets)


def _yaml_tree(tree: SourceValue, prefix: str) -> Fleet:
    entries = tree.keys("switches")["switches"].items()
    fields = (entry.keys("switch", others=("nodes", "children")) for entry in entries)
    return _tree([_entry(keys, "switch", "children") for keys in fields], prefix)


def _yaml_blocks(block: SourceValue, prefix: str) -> Fleet:
    keys = block.keys("blocks", others=("block_sizes",))
    blocks = [
        _entry(entry.keys(BLOCK, others=("nodes",)), BLOCK) for entry in keys["blocks"].items()
    ]
    return _blocks(blocks, keys["block_sizes"].items() if "block_sizes" in keys else [], prefix)


def _yaml_rings(ring: SourceValue, prefix: str) -> Fleet:
    fields = (entry.keys(_RING, others=("nodes",)) for entry in ring.keys("rings")["rings"].items())
    return _one_level(_RING, [_entry(keys, _RING) for keys in fields], prefix)


def _yaml_toruses(torus: SourceValue, prefix: str) -> Fleet:
    toruses = []
    for entry in torus.keys("toruses")["toruses"].items():
        keys = entry.keys("name", others=("nodes", "regions", "dims", "placements"))
        toruses.append(_entry(keys, "name"))
        for region in keys["regions"].items() if "regions" in keys else ():
            toruses[-1].nodes.extend(
                region.keys("nodes", others=("anchor", "dims"))["nodes"].hosts()
            )
    return _one_level(_TORUS, toruses, prefix)


def _entry(keys: Mapping[str, SourceValue], name: str, children: str = "") -> _Entry:
    nodes = keys["nodes"].hosts() if "nodes" in keys else []
    below = keys[children].names() if children in keys else []
    return _Entry(keys[name], keys[name].name(), nodes, below)


def _by_name(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    named: dict[str, _Entry] = {}
    for entry in entries:
        first = named.setdefault(entry.name, entry)
        if first is not entry:
            raise entry.at.error(f"{entry.name} is already defined at {first.at.where}; rename one")
    return named


def _tree(entries: Sequence[_Entry], prefix: str = "") -> Fleet:
    heights = _heights(_by_name(entries))
    # Of a fat tree's several parents, the one that reaches the most switches stands for all.
    widest_last = sorted(entries, key=lambda entry: -len(entry.children))[::-1]
    parents = {child: entry.name for entry in widest_last for child in entry.children}
    paths: dict[str, tuple[Domain, ...]] = {}
    for name, height in reversed(heights.items()):
        above = paths[parents[name]] if name in parents else ()
        paths[name] = (*above, Domain(switch_level(height), prefix + name))
    levels = [switch_level(height) for height in range(max(heights.values(), default=0), 0, -1)]
    return _fleet(levels, entries, paths)


def _heights(switches: Mapping[str, _Entry]) -> dict[str, int]:
    """The height of each switch, with children before their parents."""
    for switch in switches.values():
        if missing := next((child for child in switch.children if child not in switches), None):
            raise switch.at.error(f"{switch.name} has the child {missing}, which is not defined")
    heights: dict[str, int] = {}
    try:
        for name in TopologicalSorter({n: s.children for n, s in switches.items()}).static_order():
            heights[name] = 1 + max((heights[c] for c in switches[name].children), default=0)
            if heights[name] > MAX_LEVELS:
                raise switches[name].at.error(f"a cluster has at most {MAX_LEVELS} levels")
    except CycleError as error:
        loop = error.args[1]
        message = f"switches are below themselves: {' in '.join(loop)}; list only children"
        raise switches[loop[0]].at.error(message) from None
    return heights


def _blocks(entries: Sequence[_Entry], sizes: Sequence[SourceValue], prefix: str = "") -> Fleet:
    """A fleet of blocks. Each size after the first adds a level, whose domains are runs of them."""
    names = list(_by_name(entries))
    spans = {BLOCK: 1} if entries else {}
    for before, size in pairwise(sizes):
        if not 0 < before.integer() < size.integer() or size.integer() % before.integer():
            raise size.error(f"block size {size.text} must be a larger multiple of {before.text}")
        spans[f"{BLOCK}{size.integer()}"] = size.integer() // sizes[0].integer()
    paths = dict.fromkeys(names, tuple[Domain, ...]())
    for level, span in spans.items():
        for start in range(0, len(names), span):
            run = names[start : start + span]
            domain = Domain(level, prefix + "..".join(dict.fromkeys((run[0], run[-1]))))
            paths.update({name: (domain, *paths[name]) for name in run})
    return _fleet(list(reversed(spans)), entries, paths)


def _one_level(level: str, entries: Sequence[_Entry], prefix: str = "") -> Fleet:
    paths = {name: (Domain(level, prefix + name),) for name in _by_name(entries)}
    return _fleet([level] if entries else [], entries, paths)


def _fleet(
    levels: Sequence[str], entries: Sequence[_Entry], paths: Mapping[str, tuple[Domain, ...]]
) -> Fleet:
    hosts: dict[str, Host] = {}
    notes = []
    for entry in entries:
        if again := [node for node in entry.nodes if node in hosts]:
            notes.append(
                f"{entry.at.where}: {entry.name} also has {hostlists.fold(again)}; "
                "a host counts where it is first listed"
            )
        hosts |= {node: Host(node, paths[entry.name]) for node in entry.nodes if node not in hosts}
    return Fleet(tuple(map(Level, levels)), tuple(hosts.values()), tuple(notes))
