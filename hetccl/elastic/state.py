"""A job's state as plain data and raw arrays, which any number of shards can load."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hetccl.core.arrays import copy_tensor
from hetccl.elastic.shards import Box, Shard
from hetccl.engine.errors import UsageError

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
_WHOLE = Shard()
_LARGE_BYTES = 64 << 10
_NO_BYTES = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class ShardedTensor:
    """This shard's rows of a tensor that is on no mesh of torch's."""

    local: Any
    shape: tuple[int, ...]
    dim: int

    @property
    def dtype(self) -> Any:
        return self.local.dtype

    @property
    def itemsize(self) -> int:
        return int(self.local.itemsize)

    def numel(self) -> int:
        return math.prod(self.shape)

    def like(self, local: Any) -> "ShardedTensor":
        return ShardedTensor(local, self.shape, self.dim)


class ArraySpec(NamedTuple):
    """Describes one array of a state. Checkpoints store it by position."""

    library: str
    """`numpy`, `torch`, or `dtensor` for a tensor on the replica's mesh."""
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    """That of the whole array."""
    dim: int | None
    """The dimension along which the shards split it, if they do."""
    path: tuple[str, ...]
    """The keys that lead to it, from the object's name on."""

    @property
    def is_each_shards_own(self) -> bool:
        """Whether the shards' copies may differ. Of a large whole array, the first's is enough."""
        return self.dim is not None or math.prod(self.shape) * self.itemsize < _LARGE_BYTES

    def sources(self, wanted: Box, reader: Shard, writers: int) -> dict[int, Box]:
        """The parts of `wanted`, by the shard that has each in a replica of `writers` shards."""
        numbers: Sequence[int] = range(writers)
        if self.dim is None:
            numbers = [reader.number % writers] if self.is_each_shards_own else [0]
        parts = {n: wanted.overlap(Shard(n, writers).box(self.shape, self.dim)) for n in numbers}
        return {number: part for number, part in parts.items() if part.elements}

    def allocate(self, box: Box) -> Bytes:
        """Memory for a block of it, with one more dimension for the bytes of an element."""
        return np.empty((*box.shape, self.itemsize), np.uint8)


class Layout(NamedTuple):
    """All of a state but the contents of its arrays. JSON can hold it."""

    outline: Any
    specs: list[ArraySpec]


class JobState:
    """The objects that a newcomer is sent, by name: arrays, or anything with a `state_dict`."""

    def __init__(self, objects: Mapping[str, Any], shard: Shard = _WHOLE) -> None:
        self.shard = shard
        self._objects = dict(objects)
        for name, item in self._objects.items():
            if not _is_array(item) and not hasattr(item, "load_state_dict"):
                raise UsageError(
                    f"state[{name!r}] is a {type(item).__name__}; give an array, or an object with "
                    "state_dict() and load_state_dict()"
                )
        self.pack()

    def facts(self) -> list[str]:
        """Lines that differ for other shapes. They leave out an optimizer's, which come later."""
        objects = sorted(self._objects.items())
        arrays = {
            ".".join(path): array
            for path, array in self._templates().items()
            if not _is_optimizer(self._objects[path[0]])
        }
        names = ", ".join(_describe_object(name, item) for name, item in objects)
        elements = sum(math.prod(array.shape) for array in arrays.values())
        return [
            f"the state [{names}] of {len(arrays)} arrays, {elements} elements",
            *(f"{name} as {_dtype_name(x)}{[*x.shape]}" for name, x in sorted(arrays.items())),
            *(fact for name, item in objects for fact in self._optimizer_facts(name, item)),
        ]

    def pack(self) -> tuple[Layout, list[Any]]:
        """The layout, and this shard's part of each array. The arrays are not copied."""
        packer = _Packer(self.shard)
        values = {k: v if _is_array(v) else v.state_dict() for k, v in self._objects.items()}
        return Layout(packer.outline(values, ()), packer.specs), packer.arrays

    def split_dims(self, specs: Sequence[ArraySpec]) -> list[int | None]:
        """The dimension along which this replica splits each of another replica's arrays."""
        return [dim for _, dim in self._placements(specs)]

    def unpack(self, layout: Layout, parts: Sequence[Bytes]) -> None:
        """Loads this shard's part of each array, as cut by `split_dims`."""
        placed = zip(layout.specs, parts, self._placements(layout.specs), strict=True)
        arrays = (_array_from(spec, part, mesh, dim) for spec, part, (mesh, dim) in placed)
        for name, value in _rebuild(layout.outline, arrays, self._mesh()).items():
            item = self._objects[name]
            if isinstance(item, np.ndarray):
                np.copyto(item, value)
            elif _is_array(item):
                copy_tensor(item.local if isinstance(item, ShardedTensor) else item, value)
            else:
                item.load_state_dict(value)

    def _placements(self, specs: Sequence[ArraySpec]) -> Iterator[tuple[Any, int | None]]:
        """The mesh, if any, and the split dimension that each array has in this replica."""
        templates, mesh = self._templates(), self._mesh()
        for spec in specs:
            template = templates.get(spec.path, templates.get(spec.path[:3]))
            if isinstance(template, ShardedTensor):
                yield None, template.dim
            elif template is not None and tuple(template.shape) == spec.shape:
                is_split = _is_on_replica_mesh(template, self.shard)
                yield (template.device_mesh, split_dim(template)) if is_split else (None, None)
            elif spec.library == "dtensor" and mesh is not None:
                yield mesh, spec.dim
            else:
                yield None, None

    def _templates(self) -> dict[tuple[str, ...], Any]:
        """The arrays that exist from the start. A parameter stands for its optimizer's tensors."""
        found: dict[tuple[str, ...], Any] = {}
        for name, item in self._objects.items():
            if _is_array(item):
                found[name,] = item
            elif hasattr(item, "named_parameters"):
                found |= {(name, k): v for k, v in item.state_dict().items() if _is_array(v)}
            elif _is_optimizer(item):
                parameters = (p for group in item.param_groups for p in group["params"])
                found |= {(name, "state", str(n)): p for n, p in enumerate(parameters)}
        return found

    def _mesh(self) -> Any:
        sharded = (array for array in self._templates().values() if _is_dtensor(array))
        return next((array.device_mesh for array in sharded), None)

    def _optimizer_facts(self, name: str, item: Any) -> Iterator[str]:
        """An optimizer's state goes by position, so its parameters must be in the same order."""
        if not _is_optimizer(item):
            return
        modules = [each for each in self._objects.values() if hasattr(each, "named_parameters")]
        names = {id(p): key for module in modules for key, p in module.named_parameters()}
        for number, group in enumerate(item.param_groups):
            for index, parameter in enumerate(group["params"]):
                own = names.get(id(parameter), f"a tensor of shape {[*parameter.shape]}")
                yield f"{own} as parameter {index} in group {number} of {name}"


class _Packer:
    """Walks a nest of plain data, and sets its arrays aside."""

    def __init__(self, shard: Shard) -> None:
        self.specs: list[ArraySpec] = []
        self.arrays: list[Any] = []
        self._shard = shard

    def outline(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            kind = "counter" if isinstance(value, Counter) else "dict"  # As in MultiStepLR.
            return [kind, [self.outline([k, item], (*path, k)) for k, item in value.items()]]
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, [self.outline(item, path) for item in value]]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return self._add(value, "numpy", value.dtype.str, path)
        if isinstance(value, ShardedTensor):
            return self._add(value, "torch", _dtype_name(value), path)
        if _is_array(value) and str(getattr(value, "layout", "")) == "torch.strided":
            return self._outline_tensor(value, path)
        raise UsageError(
            f"{_describe_path(path)} holds a {type(value).__name__}, and nothing is sent as a "
            "pickle; keep to dense arrays, numbers, strings, None, lists, tuples and dicts"
        )

    def _outline_tensor(self, tensor: Any, path: tuple[Any, ...]) -> Any:
        if _is_on_replica_mesh(tensor, self._shard):
            return self._add(tensor, "dtensor", _dtype_name(tensor), path)
        local = self._add(local_part(tensor), "torch", _dtype_name(tensor), path)
        if not _is_dtensor(tensor):
            return local
        # Its mesh is the user's own affair, so the receiver must hold the same part of it.
        dims = [getattr(placement, "dim", None) for placement in tensor.placements]
        return ["local part", local, [*tensor.shape], tensor.stride(), dims]

    def _add(self, array: Any, library: str, dtype: str, path: tuple[Any, ...]) -> list[str]:
        dim, local = split_dim(array), local_part(array)
        if tuple(local.shape) != self._shard.box(array.shape, dim).shape:
            raise UsageError(f"{_describe_path(path)} must be sharded as torch.chunk cuts it")
        keys = tuple(map(str, path))
        self.specs.append(ArraySpec(library, dtype, array.itemsize, (*array.shape,), dim, keys))
        self.arrays.append(local)
        return ["array"]


def bytes_of(array: Any) -> Bytes:
    """The array's bytes on the host. They may be the array's own memory."""
    if isinstance(array, np.ndarray | np.generic):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dense = array.detach().cpu().resolve_conj().contiguous().reshape(-1)
    if dense.stride() != (1,):  # A single element counts as contiguous with any stride.
        dense = dense.as_strided(dense.shape, (1,))
    raw: Bytes = dense.view(sys.modules["torch"].uint8).numpy() if dense.numel() else _NO_BYTES
    return raw


def local_part(array: Any) -> Any:
    """This rank's part of a sharded tensor, on the same memory. Any other array is itself."""
    if isinstance(array, ShardedTensor):
        return array.local
    return array._local_tensor if _is_dtensor(array) else array


def split_dim(array: Any) -> int | None:
    """The dimension along which a tensor on a mesh of one dimension is sharded, if it is."""
    if isinstance(array, ShardedTensor):
        return array.dim
    return getattr(array.placements[0], "dim", None) if _is_dtensor(array) else None


def _is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray | ShardedTensor) or bool(
        torch and isinstance(value, torch.Tensor)
    )


def _is_dtensor(array: object) -> bool:
    return hasattr(array, "device_mesh")


def _is_on_replica_mesh(array: Any, shard: Shard) -> bool:
    return _is_dtensor(array) and array.device_mesh.shape == (shard.total,)


def _is_optimizer(item: object) -> bool:
    return hasattr(item, "param_groups")


def _dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _describe_object(name: str, item: object) -> str:
    return f"{name} ({type(item).__name__})" if _is_optimizer(item) else name


def _describe_path(path: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def _array_from(spec: ArraySpec, part: Bytes, mesh: Any, dim: int | None) -> Any:
    shape, raw = part.shape[:-1], part.reshape(-1)
    if spec.library == "numpy":
        return raw.view(spec.dtype).reshape(shape)
    import torch

    dtype = getattr(torch, spec.dtype)
    local = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
    if mesh is None:
        return local.reshape(shape)
    stride = torch.empty(spec.shape, device="meta").stride()
    return _dtensor(local.reshape(shape), mesh, spec.shape, stride, [dim])


def _dtensor(
    local: Any, mesh: Any, shape: Sequence[int], stride: Sequence[int], dims: Sequence[int | None]
) -> Any:
    import torch
    from torch.distributed import tensor

    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in dims]
    size = torch.Size(shape)
    return tensor.DTensor.from_local(local, mesh, placements, shape=size, stride=(*stride,))


def _rebuild(outline: Any, arrays: Iterator[Any], mesh: Any) -> Any:
    match outline:
        case ["dict" | "list" | "tuple" as kind, items]:
            make: Any = {"dict": dict, "list": list, "tuple": tuple}[kind]
            return make([_rebuild(item, arrays, mesh) for item in items])
        case ["counter", items]:
            return Counter(_rebuild(["dict", items], arrays, mesh))
        case ["array"]:
            return next(arrays)
        case ["local part", local, shape, stride, dims]:
            return _dtensor(_rebuild(local, arrays, mesh), mesh, shape, stride, dims)
    return outline
