"""The traces of one Python function, and which of them serves a call."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fractalnb.data import tree
from fractalnb.data.collector import fewer_collections
from fractalnb.data.errors import DataError, Error
from fractalnb.data.forks import postponing_forks
from fractalnb.data.pairs import with_pairs
from fractalnb.data.places import at_users_line
from fractalnb.ir.program import Function
from fractalnb.lang.numbers import RangeChecks
from fractalnb.lang.signature import Natives, Signature, describe
from fractalnb.lang.tracing import Traced, definition, trace
from fractalnb.runtime import autocast
from fractalnb.runtime.cache import Cache
from fractalnb.runtime.call import Call, flat_call
from fractalnb.runtime.captures.draws import global_generators
from fractalnb.runtime.captures.libraries import is_immutable
from fractalnb.runtime.captures.snapshot import Snapshot, refusing_draws, take_snapshot
from fractalnb.transform.complex_parts import split_complex
from fractalnb.transform.constants import Variants
from fractalnb.transform.outline import outline_of

_TRACES_KEPT = 64
_SNAPSHOTS_KEPT = 2  # so that a model can go back and forth between training and evaluation
_numbers = itertools.count()


@dataclass
class _Trace:
    """`replay` gives the captured arrays of a later call, or None if the function must be traced again."""

    function: Function
    result_structure: tree.Structure
    check_ranges: RangeChecks
    varying: list[Any]  # the constants that differ between the function's traces, and so are parameters
    replay: Callable[[Sequence[Any]], list[Any] | None]
    tape: Any  # of what it does with PyTorch, if that can be repeated


@dataclass(eq=False)
class Moment:
    """One state of all that the function reads, and its traces then. With no snapshot, every call is traced."""

    snapshot: Snapshot | None
    key: Hashable
    traces: Cache[list[_Trace]] = field(default_factory=lambda: Cache(_TRACES_KEPT))
    token: object = field(default_factory=object)  # stands for it, and keeps none of its arrays alive


class Traces:
    def __init__(self, function: Callable[..., Any], reads_nothing: bool = False) -> None:
        self._function, self._roots = function, [] if reads_nothing else [function]
        self._moments: Cache[list[Moment]] = Cache(_TRACES_KEPT)
        self._without_constants: list[Moment] = []
        self._variants: Cache[Variants] = Cache(_TRACES_KEPT)
        self.warned: set[str] = set()  # the back ends that have said that they skip `ft.debug.print`
        self.number = next(_numbers)
        self.kept_for_graphs: dict[Hashable, Any] = {}  # what the graphs of `torch.compile` know only by name

    def now(self, constants: dict[str, Any]) -> tuple[Moment, Sequence[Any]]:
        """The state of what the function reads, and the PyTorch tensors among that."""
        key = tuple([(name, _constant_key(name, constants[name])) for name in sorted(constants)]) if constants else ()
        moments = self._moments.get(key, list) if key else self._without_constants
        for moment in moments:
            tensors = moment.snapshot.tensors() if moment.snapshot else ()
            if tensors is not None:
                return moment, tensors
        moment = Moment(take_snapshot([*self._roots, *constants.values()]), key)
        moments[:] = moment, *moments[: _SNAPSHOTS_KEPT - 1]
        return moment, (moment.snapshot and moment.snapshot.tensors()) or ()

    def bind(
        self,
        moment: Moment,
        tensors: Sequence[Any],
        names: Sequence[str],
        arguments: Sequence[Any],
        constants: dict[str, Any],
    ) -> Call:
        natives: Natives = {}
        try:
            values, signature = describe(names, arguments, natives)
            if any(dtype.kind == "c" for dtype, *_ in signature[1]):
                call = self.bind(moment, tensors, names, with_pairs(tuple(arguments)), constants)
                call.repeatable = False  # a shortcut would read the arrays as they were given
                return call
            found, captured = self.find(moment, tensors, names, signature, constants, natives)
        except Error as error:
            at_users_line(error)
            raise
        found.check_ranges(values)
        call = flat_call(found.function, [*captured, *found.varying], found.result_structure, values, natives)
        call.arguments = arguments
        call.repeatable = not call.captured and found.replay is _nothing_captured
        return call

    def find(
        self,
        moment: Moment,
        tensors: Sequence[Any],
        names: Sequence[str],
        signature: Signature,
        constants: dict[str, Any],
        natives: Natives,
    ) -> tuple[_Trace, list[Any]]:
        """The trace for arguments of these types, and the arrays that it captures now."""
        known = moment.traces.get((signature, autocast.key(natives)), list)
        found = known[0] if known else None
        captured = found.replay(tensors) if found else None
        if found is None or captured is None:
            found, captured = self._trace(moment, tensors, names, signature, constants, natives)
            known[:] = [found]
        return found, captured

    @fewer_collections()
    def _trace(
        self,
        moment: Moment,
        tensors: Sequence[Any],
        names: Sequence[str],
        signature: Signature,
        constants: dict[str, Any],
        natives: Natives,
    ) -> tuple[_Trace, list[Any]]:
        generators = moment.snapshot.generators if moment.snapshot else global_generators()
        with refusing_draws(generators, definition(self._function)), recording(tensors) as recorder:
            traced = trace(self._function, names, signature, constants, autocast.asker(natives))
        with postponing_forks:
            real = split_complex(traced.function)
            function, varying = self._variants.get((moment.key, outline_of(real.body)), lambda: Variants(real)).add(
                real
            )
        tape = recorder.tape(traced.captured) if recorder and moment.snapshot else None
        replay = _replay(traced, recorder, tape) if moment.snapshot else _trace_again
        return _Trace(function, traced.result_structure, traced.check_ranges, varying, replay, tape), traced.captured


def recording(tensors: Sequence[Any]) -> Any:
    """A context that watches PyTorch, if that is in use."""
    if "torch" not in sys.modules:
        return contextlib.nullcontext()
    with postponing_forks:
        from fractalnb.runtime.captures.tape import Recorder

    return Recorder(tensors)


def _replay(traced: Traced, recorder: Any, tape: Any) -> Callable[[Sequence[Any]], list[Any] | None]:
    captured = traced.captured
    if recorder is None:
        return (lambda _: captured) if captured else _nothing_captured
    if tape is None:
        return _trace_again
    return tape.replay if tape else _nothing_captured  # type: ignore[no-any-return]


def _nothing_captured(tensors: Sequence[Any]) -> list[Any]:
    return []


def _trace_again(tensors: Sequence[Any]) -> None:
    return None


class _ByIdentity:
    """Two objects may be equal, and yet differ in what a function reads of them."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _constant_key(name: str, value: Any, is_field: bool = False) -> Any:
    """1, 1.0 and True are equal in Python, and so are 0.0 and -0.0, but they trace to different programs."""
    kind = type(value)
    if kind is int or kind is bool or kind is str:
        return kind, value
    if isinstance(value, tuple | list | frozenset):
        return kind, tuple([_constant_key(name, item, is_field) for item in value])
    if isinstance(value, dict):
        return kind, _constant_key(name, list(value.items()), is_field)
    if dataclasses.is_dataclass(kind):
        names = {each.name for each in dataclasses.fields(kind)} | set(getattr(value, "__dict__", ()))
        return kind, tuple([_constant_key(name, getattr(value, each, None), True) for each in sorted(names)])
    if isinstance(value, types.MethodType):
        return value.__func__, _ByIdentity(value.__self__)
    if not is_field and not isinstance(value, Hashable):
        raise DataError(
            f"{name} is keyword-only, so it is a compile-time constant and must be hashable, "
            f"which {kind.__name__} is not. Make it a positional parameter to pass data."
        )
    return (kind, value, repr(value)) if is_immutable(value) and isinstance(value, Hashable) else _ByIdentity(value)
