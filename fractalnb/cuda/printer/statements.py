"""Tile IR as Python statements."""

from __future__ import annotations

import linecache
import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fractalnb.cuda.printer.writer import Writer
from fractalnb.ir.pointwise import POINTWISE
from fractalnb.ir.skeleton import Block, Statement, Variable, walk
from fractalnb.ir.tile import Tile
from fractalnb.isa.descriptors import ADDRESS_MASK

Value = Variable[Tile]

_LONGEST_INLINE = 44
_OPERATORS = {"floor_divide": "{0} // {1}", "remainder": "{0} % {1}"}
_HINTS = {"load": "loaded", "affine": "index", "part": "product", "address": "address", "iota": "ramp"}
_HINTS |= {"any_in_warp": "needed", "exp2": "power"}
# The operations that are one call: its function, and the attributes that follow the operands.
_CALLS = {
    "round": ("tile.round_to", "to"),
    "load": ("tile.load", "width"),
    "fetch": ("tile.fetch", "width"),
    "transpose": ("tile.transpose",),
    "row": ("tile.row", "number"),
    "address": ("tile.address",),
    "shuffle": ("ptx.shuffle_xor", "lanes"),
    "shuffle_from": ("ptx.shuffle",),
    "reduce": ("tile.reduce", "axis", "name"),
}
# These are never moved to where they are used.
_FIXED = ("load", "fetch", "shuffle", "shuffle_from", "full", "name", "instruction", "half")
# Python's operators, from those that bind least to those that bind most.
_LEVELS = ("or", "and", "< > >= == !=", "^", "&", "<< >>", "+ -", "* // %")
_BINDINGS = {symbol: binding for binding, symbols in enumerate(_LEVELS, 1) for symbol in symbols.split()}
_LONG_REGION = 24  # statements. A blank line stands before one that has more
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Text:
    code: str
    compound: bool = False  # needs parentheses inside an operator
    binding: int = 0  # of its outermost operator, if that is known

    @property
    def operand(self) -> str:
        return f"({self.code})" if self.compound else self.code

    def beside(self, binding: int) -> str:
        """As an operand of an operator that binds so tightly."""
        return self.code if self.binding >= binding else self.operand


def _has_no_line(statement: Statement[Tile]) -> bool:
    return statement.operation == "constant" or "nested" in statement.attributes


def type_name(dtype: np.dtype) -> str:
    return "boolean" if dtype.kind == "b" else dtype.name


def literal(value: float, dtype: np.dtype) -> Text:
    """Numba would take a bare float as a float64, and widen whatever meets it."""
    if dtype.kind == "b":
        return Text(str(bool(value)))
    if dtype == _INT32:
        return Text(str(int(value)), value < 0, len(_LEVELS) + 1)
    if dtype.kind in "iu":
        return Text(f"{dtype.name}({int(value)})")
    if math.isfinite(value):
        return Text(f"{dtype.name}({dtype.type(value)})")
    return Text(f"{dtype.name}({'math.nan' if math.isnan(value) else 'math.inf' if value > 0 else '-math.inf'})")


class BlockPrinter:
    """It chooses only names, and which values to write where they are used."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._texts: dict[Value, Text] = {}
        self._uses: Counter[Value] = Counter()
        self._constants: dict[Value, float] = {}
        self._widened: set[Value] = set()  # the int32 scalars that may be int64 to Numba, as the index of a loop is

    def declare(self, value: Value, hint: str = "value") -> str:
        self._texts[value] = Text(self.writer.fresh(value.name or hint))
        return self.code(value)

    def code(self, value: Value) -> str:
        return self._texts[value].code

    def operand(self, value: Value) -> str:
        return self._texts[value].operand

    def _exact(self, value: Value) -> str:
        """For where the dtype of a scalar decides that of a fragment, or of a variable."""
        return f"int32({self.code(value)})" if value in self._widened else self.code(value)

    def alias(self, result: Value, value: Value) -> None:
        """`result` takes over the name of `value`, which is not used again."""
        self._texts[result] = self._texts[value]

    def print(self, block: Block[Tile]) -> None:
        self._count_uses(block)
        self.block(block)

    def _count_uses(self, block: Block[Tile]) -> None:
        """A use in an inner region counts twice, so that no value is moved into a loop."""
        self._uses.update(block.results)
        own = {result for statement in block.statements for result in statement.results}
        for statement in block.statements:
            template = self._template(statement) if statement.operation == "pointwise" else None
            for place, operand in enumerate(statement.operands):
                self._uses[operand] += (template.count(f"{{{place}}}") if template else 1) + (operand not in own)
            for region in statement.regions:
                self._count_uses(region)

    def block(self, block: Block[Tile]) -> None:
        for statement in block.statements:
            is_call = statement.operation in _CALLS
            expression = self._listed_call if is_call else getattr(self, f"_value_{statement.operation}", None)
            if expression is not None and statement.results:
                self._define(statement, expression(statement))
                continue
            self._locate(statement)
            getattr(self, f"_do_{statement.operation}")(statement)

    def _locate(self, statement: Statement[Tile]) -> None:
        if statement.location:
            self.writer.at(
                statement.location, linecache.getline(statement.location.file, statement.location.line).strip()
            )

    def _define(self, statement: Statement[Tile], text: Text) -> None:
        (result,) = statement.results
        passes_on = statement.operation in ("name", "pointwise", "shuffle", "shuffle_from")
        uncast = result.type == Tile(_INT32) and not text.code.startswith("int32(")
        if passes_on and uncast and not self._widened.isdisjoint(statement.operands):
            self._widened.add(result)
        movable = statement.operation not in _FIXED and not result.name
        if _has_no_line(statement) or (movable and self._uses[result] <= 1 and len(text.code) <= _LONGEST_INLINE):
            self._texts[result] = text
            return
        self._locate(statement)
        hint = _HINTS.get(statement.operation, "mask" if result.type.dtype.kind == "b" else "value")
        if statement.operation in ("load", "fetch"):
            hint = f"{self.code(statement.operands[0])}_value"
        elif statement.operation == "instruction":
            hint = _HINTS.get(statement.attributes["name"], "words")
        self.assign(result, text.code, hint, statement.attributes.get("reason", ""))

    def assign(self, result: Value, code: str, hint: str, comment: str = "") -> None:
        self.writer.line(f"{self.declare(result, hint)} = {code}", comment)

    def _call(self, function: str, statement: Statement[Tile], *literals: object) -> Text:
        written = (f'"{each}"' if isinstance(each, str) else str(each) for each in literals)
        return Text(f"{function}({', '.join([*map(self.code, statement.operands), *written])})")

    def _listed_call(self, statement: Statement[Tile]) -> Text:
        function, *names = _CALLS[statement.operation]
        return self._call(function, statement, *(statement.attributes[name] for name in names))

    def _value_constant(self, statement: Statement[Tile]) -> Text:
        self._constants[statement.results[0]] = statement.attributes["value"]
        return literal(statement.attributes["value"], statement.results[0].type.dtype)

    def _value_name(self, statement: Statement[Tile]) -> Text:
        return self._texts[statement.operands[0]]

    def _value_iota(self, statement: Statement[Tile]) -> Text:
        count, attributes = math.prod(statement.results[0].type.shape), statement.attributes
        return Text(f"tile.{attributes['direction']}({count}, {attributes['run']}, {attributes['stride']})")

    def _value_affine(self, statement: Statement[Tile]) -> Text:
        type, code = statement.results[0].type, ""
        for value, factor in zip(statement.operands, statement.attributes["coefficients"], strict=True):
            term = self.operand(value)
            if value.type.shape and value.type.dtype != type.dtype:
                term = f"tile.cast({self.code(value)}, {type.dtype.name})"
            term = term if abs(factor) == 1 else f"{term} * {abs(factor)}"
            code += (f" - {term}" if factor < 0 else f" + {term}") if code else f"-{term}" if factor < 0 else term
        offset = statement.attributes["offset"]
        code += f" {'-' if offset < 0 else '+'} {abs(offset)}" if offset else ""
        return Text(code, True) if type.shape else Text(f"{type.dtype.name}({code})")

    def _template(self, statement: Statement[Tile]) -> str:
        entry, taken = POINTWISE[statement.attributes["name"]], statement.operands[-1].type.dtype
        if entry.name in _OPERATORS and taken.kind == "i" and self._constants.get(statement.operands[1], 0) > 0:
            return _OPERATORS[entry.name]
        if taken.kind == "b" and entry.bool_kernel:
            return entry.bool_kernel
        single = taken.name == "float32" and entry.single_kernel
        return (statement.attributes["half"] and entry.half_kernel) or single or entry.kernel

    def _value_pointwise(self, statement: Statement[Tile]) -> Text:
        type, template = statement.results[0].type, self._template(statement)
        taken = statement.operands[-1].type.dtype
        spreads = type.shape and not any(each.type.shape for each in statement.operands if each.type.dtype == taken)
        argument = self._exact if spreads else self.code
        # An operand that is a whole argument of a call needs no parentheses.
        filled = re.sub(
            r"(?<=\()\{(\d)\}(?=[,)])|(?<=, )\{(\d)\}(?=[,)])|\{(\d)\}",
            lambda found: (self.operand if found[3] else argument)(
                statement.operands[int(found[found.lastindex or 0])]
            ),
            template,
        )
        numbers = {"zero": 0, "half": 0.5, "one": 1}
        code = filled.format(**{name: literal(number, taken).code for name, number in numbers.items()})
        is_call = (
            re.fullmatch(r"tile\.\w+\([^()]*\)", re.sub(r"(?<=[( ])-?tile\.\w+\([^()]*\)", "", template)) is not None
        )
        if type.dtype.kind in "iu" and not type.shape and not is_call:
            return Text(f"{type.dtype.name}({code})")  # Numba widens integers
        return Text(code, not is_call)

    def _value_cast(self, statement: Statement[Tile]) -> Text:
        source, type = statement.operands[0].type, statement.results[0].type
        if not type.shape and source.dtype.kind == "i" and type.dtype.kind == "i":
            return self._call(type.dtype.name, statement)
        return Text(f"tile.cast({self.code(statement.operands[0])}, {type_name(type.dtype)})")

    def _value_full(self, statement: Statement[Tile]) -> Text:
        rows, columns = statement.results[0].type.shape
        return Text(f"tile.full({rows}, {columns}, {self._exact(statement.operands[0])})")

    def _value_bits(self, statement: Statement[Tile]) -> Text:
        return self._call("tile.bits", statement, *statement.results[0].type.shape)

    def _value_part(self, statement: Statement[Tile]) -> Text:
        return self._call("tile.part", statement, statement.attributes["first"], statement.results[0].type.shape[1])

    def _value_regroup(self, statement: Statement[Tile]) -> Text:
        self._uses[statement.results[0]] += 1  # the warp is together here
        return self._call("ptx.regroup", statement, statement.attributes["dtype"])

    def _value_pack(self, statement: Statement[Tile]) -> Text:
        self._uses[statement.results[0]] += 1  # each slice of it is a use
        return self._call("ptx.pack", statement, statement.attributes["dtype"])

    def _do_invert(self, statement: Statement[Tile]) -> None:
        call = self._call("tile.invert", statement, statement.attributes["pitch"], statement.results[0].type.shape[1])
        self.assign(statement.results[0], call.code, "inverse")

    def _do_warp_barrier(self, statement: Statement[Tile]) -> None:
        self.writer.line("cuda.syncwarp()", statement.attributes["reason"])

    def _do_store(self, statement: Statement[Tile]) -> None:
        self.writer.line(self._call("tile.store", statement, statement.attributes["width"]).code)

    def _do_alarm(self, statement: Statement[Tile]) -> None:
        alarms, value, mask = map(self.code, statement.operands)
        self.writer.line(f"ptx.record_maximum({alarms}, {statement.attributes['index']}, {value}, {mask})")

    def _value_half(self, statement: Statement[Tile]) -> Text:
        (tile, start), step, shift = statement.operands, statement.attributes["step"], statement.attributes["shift"]
        if self.code(start) == "0":
            return Text(f"{self.code(tile)}[{shift}]")
        return Text(f"{self.code(tile)}[{self.operand(start)} >> {step.bit_length() - 1} & 1{' ^ 1' * shift}]")

    def _do_barrier(self, statement: Statement[Tile]) -> None:
        threads = statement.attributes.get("threads")
        self.writer.line(
            f"ptx.barrier(1, {threads})" if threads else "cuda.syncthreads()", statement.attributes["reason"]
        )

    def _value_instruction(self, statement: Statement[Tile]) -> Text:
        return self._call(f"ptx.{statement.attributes['name']}", statement, *statement.attributes.get("literals", ()))

    def _do_instruction(self, statement: Statement[Tile]) -> None:
        self.writer.line(self._value_instruction(statement).code, statement.attributes.get("reason", ""))

    # Products

    def _update(self, statement: Statement[Tile], code: str) -> None:
        self.writer.line(f"{self.code(statement.operands[0])} = {code}")
        self.alias(statement.results[0], statement.operands[0])

    def _do_fma(self, statement: Statement[Tile]) -> None:
        call = self._call("tile.fma", statement, statement.attributes["depth"], statement.attributes["width"])
        self._update(statement, call.code)

    def _do_accumulate(self, statement: Statement[Tile]) -> None:
        self._update(statement, self._value_instruction(statement).code)

    def _value_descriptor(self, statement: Statement[Tile]) -> Text:
        (address, *beyond), layout = statement.operands, statement.results[0].type.layout
        assert layout is not None
        more = "".join(f" + {self.operand(each)}" for each in beyond if self.code(each) != "0")
        return Text(f"{layout.signed_bits:#x} + ({self.operand(address)} >> 4 & {ADDRESS_MASK:#x}){more}", True)

    def _slice(self, operand: Value, piece: int) -> str:
        code, layout = self.code(operand), operand.type.layout
        if layout:
            return f"{code} + {layout.place(piece)}" if piece else code
        return f"tile.part({code}, {2 * piece}, 2)" if operand.type.shape[1] > 2 else code

    def _do_dot(self, statement: Statement[Tile]) -> None:
        (*total, left, right), (result,), attributes = statement.operands, statement.results, statement.attributes
        arguments = [*(self._slice(each, attributes["piece"]) for each in (left, right)), f'"{attributes["dtype"]}"']
        if right.type.layout:
            arguments.append(str(right.type.transposed + 2 * left.type.transposed))
        first = self.code(total[0]) if total else 4 * result.type.shape[1]
        code = f"ptx.{'wgmma' if right.type.layout else 'mma'}({first}, {', '.join(arguments)})"
        if total:
            self._update(statement, code)
        else:
            self.assign(result, code, "total")

    # Variables

    def _value_operator(self, statement: Statement[Tile]) -> Text:
        (left, right), symbol = (self._texts[each] for each in statement.operands), statement.attributes["symbol"]
        binding = _BINDINGS[symbol]
        return Text(f"{left.beside(binding)} {symbol} {right.beside(binding + 1)}", True, binding)

    def _value_either(self, statement: Statement[Tile]) -> Text:
        condition, then, otherwise = (self._texts[each].beside(1) for each in statement.operands)
        return Text(f"{then} if {condition} else {otherwise}", True)

    def _value_special(self, statement: Statement[Tile]) -> Text:
        return Text(f"cuda.{statement.attributes['name']}.x")

    def _value_element(self, statement: Statement[Tile]) -> Text:
        array, *indices = map(self.code, statement.operands)
        return Text(f"{array}[{', '.join(indices)}]")

    def _do_shared_array(self, statement: Statement[Tile]) -> None:
        (array,), more = statement.results, "".join(f", {key}={value}" for key, value in statement.attributes.items())
        self.assign(array, f"cuda.shared.array({array.type.shape}, {array.type.dtype.name}{more})", "array")

    def _do_assign(self, statement: Statement[Tile]) -> None:
        target, value = statement.operands
        name = self.code(target) if target in self._texts else self.declare(target)
        self.writer.line(f"{name} = {self._exact(value)}", statement.attributes["reason"])

    # Control flow

    def _do_loop(self, statement: Statement[Tile]) -> None:
        (body,), (start, stop, *initial) = statement.regions, statement.operands
        index, *carries = body.parameters
        for carry, value, result in zip(carries, initial, statement.results, strict=True):
            if value.type.shape:
                self.alias(carry, value)
            else:
                code = self.code(value)
                self.assign(carry, f"int32({code})" if value.type.dtype == _INT32 else code, result.name or "total")
            self.alias(result, carry)
        self.declare(index)
        self._widened.add(index)
        step = statement.attributes["step"]
        limits = [self.code(start), self.code(stop), str(step) if isinstance(step, int) else self.code(step)]
        limits = limits if step != 1 else limits[limits[0] == "0" : 2]
        header = f"for {self.code(index)} in range({', '.join(limits)})"
        with self.writer.block(header, statement.attributes.get("reason", "")):
            self.block(body)
            for carry, value in zip(carries, body.results, strict=True):
                if self.code(carry) != self.code(value):
                    self.writer.line(f"{self.code(carry)} = {self._exact(value)}")

    def _do_repeat(self, statement: Statement[Tile]) -> None:
        with self.writer.block("while True"):
            self.block(statement.regions[0])

    def _do_leave(self, statement: Statement[Tile]) -> None:
        self.writer.line("break")

    def _do_when(self, statement: Statement[Tile], keyword: str = "if") -> None:
        headers, reasons = (
            (f"{keyword} {self.code(statement.operands[0])}", "else"),
            statement.attributes.get("reasons"),
        )
        for number, region in enumerate(statement.regions):
            if number and [each.operation for each in region.statements if not _has_no_line(each)] == ["when"]:
                self.block(Block(statements=region.statements[:-1]))
                self._do_when(region.statements[-1], "elif")
                continue
            if reasons and sum(not _has_no_line(each) for each in walk(region)) > _LONG_REGION:
                self.writer.paragraph()
            with self.writer.block(headers[number], reasons[number] if reasons else ""):
                self.block(region)

    def _do_amend(self, statement: Statement[Tile]) -> None:
        (needed, *values), (region,) = statement.operands, statement.regions
        for result, value in zip(statement.results, values, strict=True):
            self.assign(result, self.code(value), value.name or "amended")
        with self.writer.block(f"if {self.code(needed)}"):
            self.block(region)
            for result, value in zip(statement.results, region.results, strict=True):
                self.writer.line(f"{self.code(result)} = {self.code(value)}")
