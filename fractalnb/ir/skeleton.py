"""Statements, blocks and variables: the skeleton that the program IR and the tile IR share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from fractalnb.data.places import file_name

T = TypeVar("T")


@dataclass(frozen=True)
class Location:
    """A line of the user's program. `called` names the function of the language that they called there."""

    file: str
    line: int
    called: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{file_name(self.file)}:{self.line}"


@dataclass(frozen=True)
class UserFunction:
    """What a region was traced from. `skipped` counts the user's elements that come before its pattern's first."""

    name: str
    location: Location
    pattern: str  # as the user wrote it, such as "ft.fold"
    skipped: int = 0


@dataclass(eq=False)
class Variable(Generic[T]):
    """A value that is assigned once. `name` is a hint from the user's program, and need not be unique."""

    type: T
    name: str = ""


@dataclass(eq=False)
class Statement(Generic[T]):
    """`results = operation(*operands, **attributes)`, with a region for each function that it takes."""

    operation: str
    operands: tuple[Variable[T], ...]
    results: tuple[Variable[T], ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: tuple[Block[T], ...] = ()
    location: Location | None = None


@dataclass(eq=False)
class Block(Generic[T]):
    """A function body. Its statements may also use the variables of enclosing blocks."""

    parameters: tuple[Variable[T], ...] = ()
    statements: list[Statement[T]] = field(default_factory=list)
    results: tuple[Variable[T], ...] = ()
    source: UserFunction | None = None


def walk(block: Block[T]) -> Iterator[Statement[T]]:
    """Every statement of `block` and of the regions inside it, in program order."""
    for statement in block.statements:
        yield statement
        for region in statement.regions:
            yield from walk(region)


def producers_in(block: Block[T]) -> dict[Variable[T], Statement[T]]:
    return {result: statement for statement in walk(block) for result in statement.results}


def inputs_of(statements: Sequence[Statement[T]]) -> list[Variable[T]]:
    """What they and their regions take from outside, in the order of first use."""
    every = list(walk(Block(statements=list(statements))))
    regions = [region for each in every for region in each.regions]
    inside = {*(x for each in every for x in each.results), *(x for each in regions for x in each.parameters)}
    used = [*(x for each in every for x in each.operands), *(x for each in regions for x in each.results)]
    return [value for value in dict.fromkeys(used) if value not in inside]
