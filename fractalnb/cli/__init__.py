"""The `fractalnb` command. Each subcommand's module is imported only when it runs, which keeps `--help` quick."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from fractalnb import __version__
from fractalnb.failures import describe_failure
from fractalnb.isa.targets import TARGETS

__all__ = ["main"]

_BACKENDS = ("cuda", "emulator", "cpu", "interp")
_STAGES = ("ir", "derived", "graph", "nest", "schedule", "tile", "kernel", "ptx", "trace")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    options = _parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from the user, in any script
    try:
        status: int = importlib.import_module(f"fractalnb.cli.{options.command}").main(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains too
        return 141
    except KeyboardInterrupt:
        print("interrupted. What was compiled is kept, so running it again goes on from there.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("FRACTALNB_TRACEBACK"):
            raise
        print(describe_failure(error), file=sys.stderr)
        return 2


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, extra = parser.parse_known_args(arguments)
    # argparse ends a list of operands at the first option, and would refuse `lesson check --rung 3 mine.py`.
    if options.command == "lesson" and not any(word.startswith("-") for word in extra):
        options.operands += extra
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fractalnb",
        description="Compile map, scan and fold over nested lists of tensors to GPU kernels.",
        epilog="Exit status: 0 agreed, 1 disagreed or a hazard was found, 2 bad usage, program or input, "
        "3 the check was inconclusive.",
    )
    parser.add_argument("--version", action="version", version=f"fractalnb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "run a program's kernels, and check them against the reference")
    _add_program(run)
    run.add_argument("--backend", choices=_BACKENDS, help="default: cuda if there is a GPU, else emulator")
    run.add_argument("--no-check", action="store_true", help="do not run the reference")
    run.add_argument("--rows", type=_count, metavar="N", help="check a sample of N rows; default: all")
    run.add_argument("--output", metavar="FILE", help="save the results, unless the check finds them wrong")
    run.add_argument("--trace", action="store_true", help="draw what the compiler and the kernels did")
    run.add_argument("--html", metavar="FILE", help="write the trace as one self-contained page")
    run.add_argument("--json", action="store_true", help="print one JSON object")

    show = command("show", "print one level of the compiler's work; needs no GPU")
    _add_program(show)
    show.add_argument("--stage", choices=_STAGES, help="default: schedule; with --html, trace, which draws them all")
    show.add_argument("--dot", action="store_true", help="print the graph stage in Graphviz's DOT language")
    show.add_argument("--html", metavar="FILE", help="write the stage as one self-contained page")

    fuzz = command("fuzz", "check generated programs, or one program on generated lengths, values and schedules")
    _add_program(fuzz, optional=True)
    fuzz.add_argument("--backend", action="append", choices=_BACKENDS[:3], help="repeatable; default: cpu and run's")
    fuzz.add_argument("--gradients", action="store_true", help="try the gradients of generated programs")
    fuzz.add_argument("--spellings", action="store_true", help="respell generated programs, and compare their plans")
    fuzz.add_argument("--count", type=_count, help="how many seeds to try, from --seed on; default: 100")
    fuzz.add_argument("--seconds", type=_count, help="start no trial after this long")
    fuzz.add_argument("--jobs", type=_count, default=1, help="how many processes to use; default: 1")
    fuzz.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    fuzz.add_argument("--shrink", type=_count, default=60, metavar="SECONDS", help="for a failure; default: 60")
    fuzz.add_argument("--timeout", type=_count, default=300, metavar="SECONDS", help="CPU time a trial; default: 300")
    fuzz.add_argument("--output", default="fuzz-failures", metavar="FOLDER", help="default: %(default)s")
    fuzz.add_argument("--json", action="store_true", help="print one JSON object, with every count")

    lesson = command("lesson", "learn why tiling works, from one matmul under a ladder of schedules; needs no GPU")
    topics = (
        "idea, ladder, a rung (1 to 7, or its name), barriers, tiles [SIZE ...], starter RUNG, check FILE|FOLDER, "
        "draw FILE or notebook; default: the whole lesson"
    )
    lesson.add_argument("topic", nargs="?", metavar="TOPIC", help=topics)
    operands = "your kernel or a folder of them, a starter's rung, or sizes of tile such as 24, 32x64 or 16x16x128"
    lesson.add_argument("operands", nargs="*", metavar="OPERAND", help=operands)
    lesson.add_argument("--rung", metavar="RUNG", help="with check: fail a kernel that is not at this rung")
    lesson.add_argument("--save", metavar="PATH", help="write a rung, starter or notebook, or all rungs to a folder")
    lesson.add_argument("--html", metavar="FILE", help="write one self-contained page, with a roofline plot")
    lesson.add_argument("--size", type=_count, default=4096, help="at which a GPU is timed, or 0; default: 4096")
    lesson.add_argument("--target", choices=tuple(TARGETS), help="default: the GPU's, else sm_90")
    lesson.add_argument("--json", action="store_true", help="print the figures as one JSON object")

    samples = command("samples", "list the sample programs, or print the source of one")
    samples.add_argument("name", nargs="?", metavar="SAMPLE")
    samples.add_argument("--json", action="store_true", help="print the list as JSON")

    bench = command("bench", "time samples beside their peers on a GPU, or time and check a program of your own")
    rows = "rows, samples or patterns such as 'lstm*' (default: all); or one program, as run takes it"
    bench.add_argument("rows", nargs="*", metavar="ROW|PROGRAM", help=rows)
    _add_arguments(bench, seed=None)
    bench.add_argument("--json", action="store_true", help="for a program of your own, print one JSON object")
    bench.add_argument("--results", metavar="FILE", help="default: benchmarks/results.json")
    bench.add_argument("--commit", help="the commit to record; default: $FRACTALNB_COMMIT, else the checkout's")
    bench.add_argument("--timeout", type=_count, default=900, metavar="SECONDS", help="for each row; default: 900")
    bench.add_argument("--jobs", type=_count, default=0, metavar="N", help="rows at a time; default: by the cores")
    bench.add_argument("--schedule", action="append", metavar="FIELDS", help="only time our side, as in rows=64,band=4")
    bench.add_argument("--list", action="store_true", help="only list the rows")
    bench.add_argument("--table", nargs="+", metavar="PAGE", help="only rewrite the figures in these Markdown pages")

    tune = command("tune", "search for a program's fastest schedule, and remember it; needs a GPU")
    _add_program(tune)
    tune.add_argument("--precision", choices=("full", "tf32"), help="default: the program's own")
    tune.add_argument("--seconds", type=_count, default=120, help="how long to search; default: 120")
    tune.add_argument("--jobs", type=_count, default=0, metavar="N", help="compilers at a time; default: one a core")
    tune.add_argument("--dry-run", action="store_true", help="report the best schedule, and do not remember it")
    tune.add_argument("--json", action="store_true", help="print one JSON object")

    doctor = command("doctor", "report versions, the GPU and the cache, and run a small kernel")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _add_program(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    places = "file.py, file.py:name, or the name of a sample"
    parser.add_argument("program", nargs="?" if optional else None, metavar="PROGRAM", help=places)
    _add_arguments(parser)


def _add_arguments(parser: argparse.ArgumentParser, seed: int | None = 0) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="pass a keyword to inputs()")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE[:key][:keyword=value]",
        help="read an argument; key picks a value or a column, and a table takes delimiter=, decimal= and header=",
    )
    parser.add_argument("--seed", type=_count, default=seed, help="of the generator given to inputs(); default: 0")
    parser.add_argument("--target", choices=tuple(TARGETS), help="default: the GPU's, else sm_90")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)
