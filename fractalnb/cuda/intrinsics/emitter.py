"""Emitting LLVM for single values: instructions, library calls and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fractalnb.cuda.intrinsics.kinds import BOOL, FLOAT32, FLOAT64, INT32, INT64, Kind, require
from fractalnb.isa import instructions
from fractalnb.isa.instructions import Instruction
from fractalnb.isa.targets import Target

BIT, HALF_WORD, WORD, LONG = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_REGISTERS = {"h": HALF_WORD, "r": WORD, "n": WORD, "l": LONG, "f": ir.FloatType(), "d": ir.DoubleType()}
_ATTRIBUTES = {"none": ("nounwind", "readnone"), "collective": ("nounwind", "convergent")}


def llvm_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    return BIT if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def constant(value: float, dtype: np.dtype) -> ir.Constant:
    """`value` converted as `tile.cast` would."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return llvm_type(dtype)(float(dtype.type(value)))
    if dtype == BOOL:
        return BIT(int(value != 0))
    if isinstance(value, float):
        limits = np.iinfo(dtype)
        value = 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    half = 1 << (8 * dtype.itemsize - 1)
    return llvm_type(dtype)((int(value) + half) % (2 * half) - half)


def grid(values: Sequence[ir.Value], shape: tuple[int, ...] = (1, 1)) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def each(function: Callable[..., ir.Value], *grids: np.ndarray) -> np.ndarray:
    """A pure `function` of each element of the broadcast grids. Equal operands are computed once."""
    spread = np.broadcast(*grids, np.empty((1, 1)))
    done: dict[tuple[int, ...], ir.Value] = {}
    results = []
    for *operands, _ in spread:
        key = tuple(map(id, operands))
        if key not in done:
            done[key] = function(*operands)
        results.append(done[key])
    return grid(results, spread.shape)


class Emitter:
    """An LLVM builder, and the target that it builds for."""

    def __init__(self, builder: ir.IRBuilder, target: Target) -> None:
        self.builder = builder
        self.target = target
        self._words: dict[tuple[int, int, str], ir.Value] = {}  # by the pairs that they were widened to

    def has(self, instruction: Instruction) -> bool:
        return instruction.runs_on(self.target)

    def run(self, instruction: Instruction, *operands: ir.Value) -> list[ir.Value]:
        """Emit `instruction` and give its results. One that works in place takes their old values last."""
        require(self.has(instruction), f"{instruction.name} needs {instruction.least}, not {self.target.name}")
        count = len(instruction.results)
        # A sequence may write a result before it has read every operand, so the two must not share a register.
        prefix = "=&" if instruction.text.startswith("{") and not instruction.in_place else "="
        constraints = [prefix + letter for letter in instruction.results] + list(instruction.operands)
        if instruction.in_place:
            constraints += map(str, range(count))
        if instruction.effect != "none":
            constraints.append("~{memory}")
        types = [_REGISTERS[letter] for letter in instruction.results]
        returns = ir.LiteralStructType(types) if count > 1 else types[0] if count else ir.VoidType()
        signature = ir.FunctionType(returns, [operand.type for operand in operands])
        code = ir.InlineAsm(signature, instruction.text, ",".join(constraints), instruction.effect != "none")
        result = self.builder.call(code, operands, attrs=_ATTRIBUTES.get(instruction.effect, ("nounwind",)))
        if instruction.effect == "wait":
            set.add(result.attributes, "noduplicate")  # llvmlite's own `add` does not know this one
        return [result] if count == 1 else [self.builder.extract_value(result, index) for index in range(count)]

    def call(self, name: str, *operands: ir.Value) -> ir.Value:
        """Call an external function whose result has the type of its operands."""
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(operands[0].type, [operand.type for operand in operands]), name)
        return self.builder.call(module.globals[name], operands)

    def libdevice(self, name: str, *operands: ir.Value) -> ir.Value:
        return self.call(f"__nv_{name}{'f' if isinstance(operands[0].type, ir.FloatType) else ''}", *operands)

    def outlined(self, body: Callable[..., ir.Value], dtype: np.dtype, *operands: ir.Value) -> ir.Value:
        """`body(emitter, dtype, *operands)`, written out once for the module. NVVM inlines it."""
        module, name = self.builder.module, f"fractalnb{body.__name__}_{dtype.name}"
        if name not in module.globals:
            function = ir.Function(module, ir.FunctionType(llvm_type(dtype), [x.type for x in operands]), name)
            function.linkage = "internal"
            function.attributes.add("alwaysinline")
            inner = Emitter(ir.IRBuilder(function.append_basic_block()), self.target)
            inner.builder.ret(body(inner, dtype, *function.args))
        return self.builder.call(module.globals[name], operands)

    def compare(self, symbol: str, dtype: np.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        if dtype.kind == "f":
            return (self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered)(symbol, x, y)
        return (self.builder.icmp_signed if dtype.kind == "i" else self.builder.icmp_unsigned)(symbol, x, y)

    def resize(self, x: ir.Value, wanted: ir.IntType, signed: bool = False) -> ir.Value:
        if x.type.width > wanted.width:
            return self.builder.trunc(x, wanted)
        return (self.builder.sext if signed else self.builder.zext)(x, wanted)

    def words_of(self, kind: Kind, values: np.ndarray) -> list[ir.Value]:
        """The low and the high word of an integer argument."""
        whole = self.read(kind, values, INT64)[0, 0]
        return [self.builder.trunc(part, WORD) for part in (whole, self.builder.lshr(whole, LONG(32)))]

    def convert(self, x: ir.Value, old: np.dtype, new: np.dtype) -> ir.Value:
        builder, wanted = self.builder, llvm_type(new)
        if old == new:
            return x
        if new == BOOL:
            return self.compare("!=", old, x, constant(0, old))
        if old == BOOL:
            return builder.select(x, constant(1, new), constant(0, new))
        if old.kind == "f" and new.kind == "f":
            return builder.fpext(x, wanted) if new == FLOAT64 else builder.fptrunc(x, wanted)
        if old.kind == "f":
            return self._truncate(x, old, new)
        if new.kind == "f":
            return builder.sitofp(x, wanted) if old.kind == "i" else builder.uitofp(x, wanted)
        return self.resize(x, wanted, old.kind == "i")

    def _truncate(self, x: ir.Value, old: np.dtype, new: np.dtype) -> ir.Value:
        builder, narrow = self.builder, new.itemsize < 4
        (whole,) = self.run(
            instructions.truncate(8 * old.itemsize, max(32, 8 * new.itemsize), narrow or new.kind == "i"), x
        )
        if narrow:
            low, high = WORD(int(np.iinfo(new).min)), WORD(int(np.iinfo(new).max))
            whole = builder.select(self.compare("<", INT32, whole, low), low, whole)
            whole = builder.select(self.compare(">", INT32, whole, high), high, whole)
        return builder.select(self.compare("==", old, x, x), self.resize(whole, llvm_type(new)), constant(0, new))

    def read(self, kind: Kind, values: Any, dtype: np.dtype) -> np.ndarray:
        """An argument's grid, converted to `dtype`."""
        if kind.literal is not None:
            return grid([constant(kind.literal, dtype)])
        return values if kind.dtype == dtype else each(lambda x: self.convert(x, kind.dtype, dtype), values)

    def round_half(self, x: ir.Value, half: str) -> ir.Value:
        """The bits of the float `x` rounded to a half type, in the low half of a word."""
        builder, double = self.builder, isinstance(x.type, ir.DoubleType)
        if half == "float16":
            rounding = instructions.FLOAT16_FROM_FLOAT64 if double else instructions.FLOAT16_FROM_FLOAT32
            return builder.zext(self.run(rounding, x)[0], WORD)
        if double:
            x = self._round_to_odd(x)
        if self.has(instructions.BFLOAT16_FROM_FLOAT32):
            return builder.zext(self.run(instructions.BFLOAT16_FROM_FLOAT32, x)[0], WORD)
        bits = builder.bitcast(x, WORD)
        odd = builder.and_(builder.lshr(bits, WORD(16)), WORD(1))
        nearest = builder.lshr(builder.add(bits, builder.add(odd, WORD(0x7FFF))), WORD(16))
        return builder.select(self.compare("==", FLOAT32, x, x), nearest, WORD(0x7FFF))

    def _round_to_odd(self, x: ir.Value) -> ir.Value:
        """A float64 as a float32 whose last bit marks an inexact result, so that a second rounding is still right."""
        builder = self.builder
        (short,) = self.run(instructions.FLOAT32_TOWARD_ZERO, x)
        inexact = builder.zext(self.compare("!=", FLOAT64, builder.fpext(short, x.type), x), WORD)
        return builder.bitcast(builder.or_(builder.bitcast(short, WORD), inexact), short.type)

    def widen_pair(self, word: ir.Value, half: str) -> list[ir.Value]:
        """The two float32 that hold the halves of a word."""
        builder = self.builder
        if half == "float16":
            pair = self.run(instructions.WIDEN_FLOAT16, word)
        else:
            parts = builder.shl(word, WORD(16)), builder.and_(word, WORD(-1 << 16))
            pair = [builder.bitcast(part, ir.FloatType()) for part in parts]
        self._words[id(pair[0]), id(pair[1]), half] = word
        return pair

    def round_pair(self, low: ir.Value, high: ir.Value, half: str) -> ir.Value:
        """The word of two float32, rounded. The assembler would not see that this undoes `widen_pair`."""
        word = self._words.get((id(low), id(high), half))
        return self.run(instructions.ROUND_PAIR[half], low, high)[0] if word is None else word
