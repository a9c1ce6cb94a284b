"""From `PROGRAM`, `--set`, `--input` and `--seed` to a traced call."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import inspect
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fractalnb import sample_programs
from fractalnb.cli.inputs import blaming_shapes, read_argument
from fractalnb.cli.settings import pairs, parse_value
from fractalnb.data.dtypes import bfloat16
from fractalnb.data.errors import ProgramError
from fractalnb.failures import UsageError, blaming
from fractalnb.runtime.call import Call
from fractalnb.runtime.program import Program

_MODULE = "__fractalnb_program__"  # not "__main__", so that the file's own script does not run


def load(options: argparse.Namespace) -> tuple[Program, Call]:
    program, _, call = load_arguments(options)
    return program, call


def load_arguments(options: argparse.Namespace) -> tuple[Program, dict[str, Any], Call]:
    settings = {name: parse_value(name, text) for name, text in pairs("--set", options.set).items()}
    if "bfloat16" in repr(settings):
        bfloat16()
    files = pairs("--input", options.input)
    file, name = _locate(options.program)
    # What the file prints must not end up inside JSON or kernel source.
    with blaming(file), contextlib.redirect_stdout(sys.stderr):
        namespace = execute_file(file)
        program = _choose(file, namespace, name)
        arguments = _default_arguments(file, namespace, program, settings, options.seed)
        defaults = _replaced_defaults(program, arguments, files)
        arguments |= {name: read_argument(name, source, defaults[name]) for name, source in files.items()}
        with blaming_shapes(files, defaults, arguments):
            return program, arguments, _bind(file, program, arguments)


def sample_file(name: str) -> Path:
    names = sample_programs.names()
    if name not in names:
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, names, n=1))
        raise UsageError(f"there is no sample {name!r}.{close} `fractalnb samples` lists them.")
    return sample_programs.FOLDER / f"{name}.py"


def _locate(text: str) -> tuple[Path, str | None]:
    head, colon, tail = text.rpartition(":")
    place, name = (head, tail) if colon and tail.isidentifier() else (text, None)
    if place in sample_programs.names() or (place.isidentifier() and not Path(place).is_file()):
        return sample_file(place), name
    return Path(place).absolute(), name


def execute_file(file: Path) -> dict[str, Any]:
    try:
        source = file.read_bytes()
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    if b"\0" in source:
        raise ProgramError(f"{file.name} is not Python source")
    # NumPy knows bfloat16 by name only after a slow import. A sample names it only if `--set` does.
    if file.parent != sample_programs.FOLDER:
        bfloat16()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(file)
    if str(file.parent) not in (*sys.path, str(sample_programs.FOLDER)):
        sys.path.insert(0, str(file.parent))
    # Python trusts cached bytecode after an edit that keeps a file's size, if it is made within the same second.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
    finally:
        sys.dont_write_bytecode = before
    return vars(module)


def _programs(namespace: dict[str, Any]) -> dict[str, Program]:
    return {name: value for name, value in namespace.items() if isinstance(value, Program)}


def _choose(file: Path, namespace: dict[str, Any], name: str | None) -> Program:
    programs = _programs(namespace)
    if not programs:
        raise ProgramError(f"{file.name} has no program. Put @ft.program above a function.")
    if name is not None and name not in programs:
        raise UsageError(f"{file.name} has no program {name!r}, only {', '.join(programs)}")
    if (name or file.stem) in programs:
        return programs[name or file.stem]
    own = {name: program for name, program in programs.items() if program.__module__ == _MODULE} or programs
    if len(own) > 1:
        raise UsageError(f"{file.name} has several programs ({', '.join(own)}). Choose one with {file.name}:NAME.")
    return next(iter(own.values()))


def _default_arguments(
    file: Path, namespace: dict[str, Any], program: Program, settings: dict[str, Any], seed: int
) -> dict[str, Any]:
    """What the file's `inputs` gives. A setting that it does not take may be one of the program's constants."""
    parameters = inspect.signature(program).parameters
    inputs = namespace.get("inputs", lambda rng: {})
    if not callable(inputs):
        raise ProgramError(f"{file.name}: inputs must be a function, inputs(rng, ...), that returns the arguments")
    signature = inspect.signature(inputs)
    known = list(signature.parameters)[1:]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    constants = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    keywords = {name: value for name, value in settings.items() if takes_any or name in known}
    for name, value in keywords.items():
        default = signature.parameters[name].default if name in known else None
        if isinstance(default, tuple | list) and isinstance(value, int | float):
            keywords[name] = type(default)([value])  # `lengths=5` is a list of one, as `lengths=5,8` is one of two
    for name in settings:
        if name not in keywords and name not in constants:
            choices = ", ".join(dict.fromkeys(known + constants)) or "none"
            raise UsageError(f"--set {name}: {file.name} has no such setting. It has {choices}.")
    try:
        signature.bind(None, **keywords)
    except TypeError as error:
        raise ProgramError(f"{file.name}: inputs{signature} cannot be called as inputs(rng, ...): {error}") from None

    made = inputs(np.random.default_rng(seed), **keywords)
    if isinstance(made, tuple) and len(made) <= len(parameters):
        made = dict(zip(parameters, made, strict=False))
    if not isinstance(made, Mapping):
        raise ProgramError(f"{file.name}: inputs must return a dict of the arguments, not a {type(made).__name__}")
    if len(_programs(namespace)) > 1:  # one `inputs` may serve several programs
        made = {name: value for name, value in made.items() if name in parameters}
    # A constant is set directly, unless `inputs` took the setting and gave its own answer.
    direct = [name for name in constants if name in settings and not (name in keywords and name in made)]
    return {**made, **{name: settings[name] for name in direct}}


def _replaced_defaults(program: Program, arguments: dict[str, Any], files: dict[str, str]) -> dict[str, Any]:
    """The value that each `--input` replaces, or None."""
    parameters = inspect.signature(program).parameters
    defaults = {}
    for name in files:
        if name not in parameters:
            raise UsageError(f"--input {name}: the arguments of {program.name} are {', '.join(parameters)}")
        parameter = parameters[name]
        if parameter.kind is parameter.KEYWORD_ONLY:
            raise UsageError(f"--input {name}: {name} is a constant of {program.name}. Give it with --set.")
        defaults[name] = arguments.get(name, None if parameter.default is parameter.empty else parameter.default)
    return defaults


def _bind(file: Path, program: Program, arguments: dict[str, Any]) -> Call:
    parameters = inspect.signature(program).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [parameter.name for parameter in required if parameter.name not in arguments]:
        raise ProgramError(
            f"{file.name}: {program.name} has no value for {', '.join(missing)}. "
            "The file's inputs(rng) should return a dict with an entry for each argument."
        )
    positional, keywords = split_arguments(program, arguments)
    return program._bind(*positional, **keywords)


def split_arguments(program: Program, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that must be passed by position, and the rest."""
    parameters, keywords = inspect.signature(program).parameters.values(), dict(arguments)
    return [keywords.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY], keywords
