"""Records the vendor's calls that a function would make, and makes them natively from then on.

The function runs once, on variables in place of its integers, and its calls are only noted. It may
add a constant to a variable and pass it on, to a `Binding` or to `in_python`. Any other use of one
raises `TypeError`.

It may also take a table of offsets and sizes, whose entries are variables too. One may be added to
an address. One that is passed by itself is a size, and the call is left out whenever that is 0.
"""

from __future__ import annotations

import ctypes
import inspect
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, ParamSpec, cast

from hetccl.engine._native import Calls

_Integers = ParamSpec("_Integers")


@dataclass(frozen=True, eq=False)
class _Variable:
    """Stands for an argument, an entry of the table and a constant, while a function is recorded.

    The first two are counted from 1, and 0 stands for none.
    """

    number: int
    entry: int = 0
    offset: int = 0

    def __add__(self, more: int | _Variable) -> _Variable:
        if not isinstance(more, _Variable):
            return _Variable(self.number, self.entry, self.offset + more)
        if (self.number and more.number) or (self.entry and more.entry):
            raise TypeError("only an argument and an entry of the table can be added")
        number, entry = self.number + more.number, self.entry + more.entry
        return _Variable(number, entry, self.offset + more.offset)

    __radd__ = __add__
    __bool__ = __eq__ = __hash__ = None  # type: ignore[assignment]


class Guard(NamedTuple):
    """Protects replayed calls on an object that another thread may close."""

    lock: threading.RLock
    """This lock is held while the calls are made."""
    closed: ctypes.c_bool
    """This flag is read before each call."""
    require_open: Callable[[], None]


class Recording:
    """The calls recorded so far, and what Python must do if the replay stops at each."""

    def __init__(self) -> None:
        self.calls = Calls()
        self.guards: list[Guard] = []
        self._stops: list[Callable[[int, Sequence[int]], object]] = []
        """For each call, the handler of a stop there. It gets the call's code and the variables."""

    def add(
        self, function: Any, arguments: Sequence[Any], handle_code: Callable[[int], None]
    ) -> None:
        """Record a call. `handle_code` gets any code but 0. If it returns, the replay goes on."""
        terms = [
            (a.number, a.entry, a.offset) if isinstance(a, _Variable) else (0, 0, a)
            for a in arguments
        ]
        size = next((entry for number, entry, _ in terms if entry and not number), 0)
        self.calls.add(address_of(function), terms, size)
        guards = self.guards

        def stop(code: int, _: Sequence[int]) -> None:
            if not code:  # The replay stopped because a guard's flag was set.
                for guard in guards:
                    guard.require_open()
            handle_code(code)

        self._stops.append(stop)

    def poll_last(self, in_progress: int, query: Any, handle: int) -> None:
        """If the last call answers `in_progress`, poll `query(handle, &code)` natively for a while.

        Its `handle_code` then gets only an error, or a call that is still in progress after that.
        """
        self.calls.poll_last(in_progress, address_of(query), handle)

    def add_python(self, function: Callable[..., object], arguments: Sequence[Any]) -> None:
        variables = [(at, a) for at, a in enumerate(arguments) if isinstance(a, _Variable)]

        def stop(_: int, values: Sequence[Any]) -> None:
            given = [*arguments]
            for at, variable in variables:
                value = variable.offset
                if variable.number:
                    value += values[variable.number - 1]
                if variable.entry:
                    value += values[-1][variable.entry - 1]
                given[at] = value
            function(*given)

        self.calls.add(0, [], 0)
        self._stops.append(stop)

    def guard(self, guard: Guard) -> None:
        if guard not in self.guards:
            self.guards.append(guard)
            self.calls.stop_if(ctypes.addressof(guard.closed))

    def on_stop(self, index: int, code: int, values: Sequence[int]) -> None:
        self._stops[index](code, values)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


recording = ContextVar[Recording | None]("recording", default=None)


def in_python(function: Callable[..., object], *arguments: object) -> None:
    """Call a function whose own calls cannot be recorded: now, or at this point of each replay."""
    if made := recording.get():
        made.add_python(function, arguments)
    else:
        function(*arguments)


def replayed(
    function: Callable[_Integers, object], table_length: int = 0
) -> Callable[_Integers, None]:
    """Record a function of up to six integers, and return one that replays its calls.

    Given a `table_length`, the function has one more parameter, which is a list of that length.
    """
    count = len(inspect.signature(function).parameters)
    variables: list[object] = [_Variable(number) for number in range(1, count + 1)]
    if table_length:
        variables[-1] = [_Variable(0, entry) for entry in range(1, table_length + 1)]
    made = Recording()
    outer = recording.set(made)
    try:
        cast(Any, function)(*variables)
    finally:
        recording.reset(outer)
    replay: Callable[..., None] = partial(made.calls.run, made.on_stop)
    for guard in reversed(made.guards):
        replay = _holding(guard.lock, replay)
    return replay


def _holding(lock: threading.RLock, replay: Callable[..., None]) -> Callable[..., None]:
    def locked(*values: int) -> None:
        with lock:
            replay(*values)

    return locked
