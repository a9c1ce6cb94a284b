"""`run`, `show` and `samples`, as a user types them."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fractalnb as ft
from fractalnb import sample_programs
from fractalnb.cli.settings import parse_value
from fractalnb.runtime.call import Execution

MODEL = """\
import numpy as np
import fractalnb as ft

@ft.program
def scaled(x, *, factor=2):
    return x * factor

def inputs(rng, size=3):
    print("drew", rng.integers(1000))
    return {"x": np.ones(size, np.float32)}
"""
INTERP = "--backend", "interp"


def write(text=MODEL):
    Path("model.py").write_text(text, encoding="utf-8")
    return "model.py"


def test_the_main_job_on_the_emulator(cli):
    result = cli("run", "stacked_lstm", "--set", "hidden=32", "--backend", "emulator", "--json")
    report = json.loads(result.out)
    assert result.status == 0 and report["ok"] and report["backend"] == "emulator"
    assert report["sequential_steps"] == 12 and report["instructions"] == ["fma"]
    assert 1 <= report["launches"] <= 3 and 0 < report["error"] < 1e-5


def test_run_tells_what_is_slow_and_the_peak_memory(cli):
    write(
        "import fractalnb as ft\n"
        "model = ft.program(lambda a, b: a @ b)\n"
        "inputs = lambda rng: {'a': rng.random((9, 16)).astype('f2'), 'b': rng.random((16, 8)).astype('f4')}\n"
    )
    text = " ".join(cli("run", "model.py", "--backend", "emulator").out.split())
    assert "slow: model.py:2: product not on tensor cores" in text and "B at the peak" in text
    report = json.loads(cli("run", "model.py", "--backend", "emulator", "--json").out)
    assert [each["line"] for each in report["slow"]] == [2] and report["scratch_bytes"] >= 9 * 16 * 4


def test_with_no_gpu_run_uses_the_emulator(cli, monkeypatch):
    monkeypatch.setattr("fractalnb.cli.run.has_gpu", lambda: False)
    result = cli("run", write())
    assert result.status == 0
    assert all(words in result.out for words in ("scaled on emulator", "x: float32[3]", "1 launch", "time", "PASS"))


@pytest.mark.parametrize("stage", ["ir", "graph", "nest", "schedule", "tile", "kernel", "ptx"])
def test_show_prints_each_stage(cli, stage):
    result = cli("show", write(), "--stage", stage, "--target", "sm_80")
    assert result.status == 0 and result.out.strip() and "drew" not in result.out
    if stage == "kernel":
        assert any(isinstance(node, ast.FunctionDef) for node in ast.parse(result.out).body)
    if stage == "ptx":
        assert ".target sm_80" in result.out


def test_json_stays_alone_on_standard_output(cli):
    result = cli("run", write(), *INTERP, "--json")
    assert json.loads(result.out).keys() >= {"ok", "backend", "error", "launches", "compiled", "instructions"}
    assert "drew" in result.err


def test_the_seed_reaches_inputs(cli):
    assert cli("run", write(), *INTERP, "--seed", "7").err == f"drew {np.random.default_rng(7).integers(1000)}\n"


@pytest.mark.parametrize("value", [3, np.nan])
def test_a_wrong_result_gives_status_1(cli, monkeypatch, value):
    monkeypatch.setattr(ft.Program, "_execute", lambda *_: Execution([np.float32([2, value, 2])]))
    result = cli("run", write(), *INTERP)
    assert result.status == 1 and "FAIL" in result.out and "result[1]" in result.out
    assert not json.loads(cli("run", write(), *INTERP, "--json").out, parse_constant=pytest.fail)["ok"]
    assert cli("run", write(), *INTERP, "--no-check").status == 0


def test_a_hazard_gives_status_1_even_with_no_check(cli, monkeypatch):
    monkeypatch.setattr(ft.Program, "_execute", lambda *_: Execution([np.float32([2, 2, 2])], hazards=["a race"]))
    for flags in [], ["--no-check"]:
        result = cli("run", write(), *INTERP, *flags)
        assert result.status == 1 and "a race" in result.out


def test_a_users_text_is_not_markup(cli):
    result = cli("run", write(MODEL.replace("x * factor", "{'[/bold] :smile:': x}")), *INTERP)
    assert result.status == 0 and "result['[/bold] :smile:']" in result.out


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("256", 256),
        ("-1e-3", -0.001),
        ("float16", "float16"),
        ("'12'", "12"),
        ("false", False),
        ("8,5,10", (8, 5, 10)),
        ("[4]*2+[1]", [4, 4, 1]),
        ("two words=one", "two words=one"),
        ("", ""),
    ],
)
def test_settings_are_literals_or_words(text, value):
    assert repr(parse_value("name", text)) == repr(value)


def test_a_setting_may_be_a_constant_of_the_program(cli):
    model = write(MODEL.replace("x * factor", "ft.concat([x] * factor)"))
    assert "result: float32[20]" in cli("run", model, *INTERP, "--set", "size=4", "--set", "factor=5").out


def test_one_number_for_a_list_is_a_list_of_one(cli):
    one, spelled_out = (cli("show", "rnn_batch", "--set", f"lengths={text}") for text in ("5", "[5]"))
    assert one.status == 0 and "5 sequential steps" in one.out and one.out == spelled_out.out


def test_a_file_with_two_programs_needs_a_name(cli, refusal):
    model = write(MODEL + "@ft.program\ndef other(x):\n    return -x\n")
    assert "scaled, other" in refusal("run", model, *INTERP)
    assert "other on interp" in cli("run", f"{model}:other", *INTERP).out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("return x * factor", "return x *", ["model.py:6", "SyntaxError"]),
        ("return x * factor", "return y", ["model.py:6", "'y'"]),
        ("return x * factor", "return x if x[0] > 0 else -x", ["model.py:6", "ft.where"]),
        ("import numpy as np", "import no_such_module", ["model.py:1", "no_such_module"]),
        ("import numpy as np", "raise SystemExit(0)", ["model.py:1", "SystemExit"]),
        ("np.ones(size, np.float32)", "1 / 0", ["model.py:10", "ZeroDivisionError"]),
        ("np.ones(size, np.float32)", "ft.from_lengths(np.ones(5), [2, 4])", ["DataError: model.py:10", "6", "5"]),
        ('{"x": np.ones(size, np.float32)}', "None", ["must return a dict"]),
        ("def inputs", "def other", ["no value for x"]),
        ("size=3", "size", ["size"]),
        ("@ft.program", "", ["no program"]),
    ],
)
def test_an_error_in_the_file_names_its_place(refusal, old, new, words):
    message = refusal("run", write(MODEL.replace(old, new)), *INTERP, "--json")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "COMMAND"),
        ("run stacked_lsmt", "Did you mean stacked_lstm?"),
        ("run missing.py", "No such file"),
        ("run .", "directory"),
        ("run gru:lstm", "no program 'lstm'"),
        ("run gru --set hiden=3", "depth, hidden, lengths, dtype"),
        ("run gru --set hidden", "NAME=VALUE"),
        ("run gru --set lengths=[1,", "not a Python literal"),
        ("run gru --set hidden=wide", "gru.py:"),
        ("run gru --set dtype=float17", "float17"),
        ("run gru --backend tpu", "tpu"),
        ("run gru --seed -1", "whole number"),
        ("show gru --target sm_1", "sm_90"),
        ("samples nothing", "no sample"),
    ],
)
def test_bad_usage_is_explained(refusal, line, words):
    assert words in refusal(*line.split())


def test_samples_are_listed_and_printed(cli):
    assert [line.split()[0] for line in cli("samples").out.splitlines()] == sample_programs.names()
    assert all(entry["summary"] for entry in json.loads(cli("samples", "--json").out))
    assert cli("run", write(cli("samples", "rnn_cell").out), *INTERP).status == 0


def run_afresh(folder, *arguments):
    """What the command prints in a new process, and the modules that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "fractalnb", *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(ft.__file__).parents[1])}
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder, env=environment)
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_version_is_printed(cli):
    result = cli("--version")
    assert result.status == 0 and re.fullmatch(r"fractalnb \d+\.\d+\.\d+\n", result.out)


def test_help_needs_no_heavy_import(tmp_path):
    printed, imported = run_afresh(tmp_path, "--help")
    assert "bench" in printed and "fractalnb.cli" in imported
    assert not imported & {"numba", "llvmlite", "rich", "torch", "cuda"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ml_dtypes_is_imported_only_for_bfloat16(dtype, tmp_path):
    printed, imported = run_afresh(tmp_path, "run", "rnn_cell", "--set", f"dtype={dtype}", *INTERP)
    assert dtype in printed
    assert ("ml_dtypes" in imported) == (dtype == "bfloat16")


def test_a_module_that_a_program_imports_may_name_bfloat16(tmp_path):
    (tmp_path / "choices.py").write_text('DTYPE = "bfloat16"')
    (tmp_path / "doubled.py").write_text(
        "import numpy as np, fractalnb as ft\nfrom choices import DTYPE\n"
        "doubled = ft.program(lambda x: x + x)\ninputs = lambda rng: {'x': np.ones(3, DTYPE)}"
    )
    printed, _ = run_afresh(tmp_path, "run", "doubled.py", *INTERP)
    assert "bfloat16" in printed
