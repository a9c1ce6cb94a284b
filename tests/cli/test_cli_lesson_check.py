"""`lesson check` and `lesson draw` on the kernels that students write, and the lesson's notebook."""

import ast
import json
import linecache
from pathlib import Path

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.cli.lesson import NOTEBOOK
from fractalnb.cli.lesson.compiling import Compiled

TILED = """from numba import cuda, float32

TILE = 8

@cuda.jit
def product(A, B, C):
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    (m, k), n = A.shape, B.shape[1]
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    column, row = cuda.grid(2)
    total = float32(0)
    for start in range(0, k, TILE):
        left[y, x] = A[row, start + x] if row < m and start + x < k else 0
        right[y, x] = B[start + y, column] if column < n and start + y < k else 0
        cuda.syncthreads()  # full
        for step in range(TILE):
            total += left[y, step] * right[step, x]
        cuda.syncthreads()  # free
    if row < m and column < n:
        C[row, column] = total

def grid_and_block(m, n):
    return (-(-n // TILE), -(-m // TILE)), (TILE, TILE)
"""


def write(*changes, name="mine.py"):
    text = TILED
    for old, new in zip(changes[::2], changes[1::2]):
        assert old in text
        text = text.replace(old, new)
    Path(name).write_text(text)
    linecache.checkcache()


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    monkeypatch.setattr("fractalnb.cli.lesson.checking.SHAPES", [(9, 19, 10)])
    monkeypatch.setattr("fractalnb.cli.lesson.checking.COUNTED", (32, 16, 32))
    monkeypatch.setattr("fractalnb.cli.lesson.checking._SMALL", (8, 24, 16))
    monkeypatch.setattr("fractalnb.cli.lesson.causes._LEAST_SQUARE", 16)
    monkeypatch.setattr("fractalnb.cli.lesson.recording._SURVEYED", (32, 32, 32))


@pytest.fixture
def no_compiler(monkeypatch):
    def missing(kernel, target):
        raise ft.DeviceError("no compiler")

    monkeypatch.setattr("fractalnb.cli.lesson.compiling.ptx_for_matrices", missing)


@pytest.fixture
def check(cli):
    def run(*options):
        result = cli("lesson", "check", *options, "mine.py", "--size", "0", "--json")
        found = json.loads(result.out)
        assert result.status == (not found["ok"])
        return found

    return run


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["range(0, k, TILE)", "range(0, k // TILE * TILE, TILE)"], "A dropped last tile. At k = 19"),
        (["        for step", "        total = float32(0)\n        for step"], "only its last 3 of 19 terms"),
        (["left[y, step]", "left[step, y]"], "every 8 x 8 tile of a is transposed"),
        (["B[start + y, column]", "B[column, start + y]"], "right but for the transpose of b"),
        (["C[row, column]", "C[column, row]"], "right but for the transpose of c"),
        (["column, row = cuda", "row, column = cuda"], "write column, row = cuda.grid(2)"),
        (["A[row, start + x]", "A[row, x]"], "The loads of a do not move along k"),
        (["range(TILE)", "range(TILE - 1)"], "lacks steps 7, 15 along k"),
        (["(-(-n // TILE), -(-m // TILE))", "(n // TILE, m // TILE)"], "nothing outside c[0:8, 0:8]. Round"),
        (["C[row, column] = total", "pass"], "never stores to c"),
        (["= total", "= total * total"], None),
    ],
)
def test_wrong_numbers_get_their_cause(changes, cause, check, no_compiler):
    write(*changes)
    found = check()
    assert not found["ok"]
    assert cause in found["cause"] if cause else found["cause"] is None


def test_a_kernel_passes_at_its_own_rung_alone(cli, check, refusal, no_compiler):
    write()
    found = check("--rung", "shared")
    assert found["ok"] and (found["rung"], found["advice"], found["compiles"]) == (3, [], None)
    assert "beyond rung 2" in check("--rung", "2")["summary"]
    assert "may hold your work" in refusal("lesson", "starter", "3", "--save", "mine.py")
    Path("mine.py").write_text(cli("lesson", "starter", "3").out)
    assert check("--rung", "3")["summary"] == "it is at rung 2, coalesced, which is below rung 3, shared"
    assert "Next:" not in cli("lesson", "check", "mine.py", "--rung", "3").out  # it would name this very starter
    assert "only the compiler's kernels" in refusal("lesson", "check", "mine.py", "--rung", "7")


def test_what_slows_a_kernel_is_pointed_out_at_its_line(check, no_compiler):
    swapped = ["x, y = cuda", "y, x = cuda", "column, row = cuda", "row, column = cuda", "-n //", "-max(m, n) //"]
    write(*swapped, "-m //", "-max(m, n) //", "TILE = 8", "TILE = 16", "float32(0)", "0.0")
    found = check()
    assert found["ok"]
    assert {(each["kind"], each["line"]) for each in found["advice"]} == {
        *(("uncoalesced", line) for line in (14, 15, 21)),
        *(("bank conflicts", line) for line in (14, 15, 18)),
        ("float64", 12),
    }


def test_a_tile_that_has_a_spare_column_is_not_told_to_get_one(check, no_compiler):
    write("(TILE, TILE), float32", "(TILE, 9), float32")
    messages = [each["message"] for each in check()["advice"] if each["kind"] == "bank conflicts"]
    assert messages and all("spans two rows" in each and "one more column" not in each for each in messages)


def test_a_barrier_with_no_parentheses_is_named(refusal, no_compiler):
    write("cuda.syncthreads()  # full", "cuda.syncthreads")
    message = refusal("lesson", "check", "mine.py")
    assert "mine.py:16" in message and "cuda.syncthreads is named but not called" in message


def test_a_race_is_explained_and_shown_to_give_wrong_numbers(cli, no_compiler):
    write("cuda.syncthreads()  # free", "pass", "right[step, x]", "right[step, x]  # <b>[red]")
    result = cli("lesson", "check", "mine.py", "--size", "0", "--html", "page.html")
    words = " ".join(result.out.split())
    assert result.status == 1 and "FAIL a race on line 14" in words
    assert "When one warp runs ahead of the others, at 8 x 24 x 16, there are 64 of 128 wrong" in words
    assert "<b>[red]" in result.out and "<b>[red]" not in Path("page.html").read_text()


def test_a_kernel_that_numba_refuses_fails(check):
    helper = ["@cuda.jit\n", "def same(x):\n    return x\n@cuda.jit\n", "= total", "= same(total)"]
    write(*helper)
    assert check()["summary"] == "Numba will not compile line 23"
    write("A[row, start", "A[row / 1, start")
    assert check()["summary"] == "Numba will not compile line 14"
    write(*helper, "def same", "@cuda.jit(device=True)\ndef same")
    found = check()
    assert found["ok"] and found["compiles"]


def test_a_launch_is_guessed_from_the_tile_and_a_computed_shape_fails_with_no_compiler(cli, refusal, no_compiler):
    unlaunched = ["TILE", "WIDTH", "def grid_and_block", "def other"]
    write("left = cuda.shared.array((TILE, TILE)", "left = cuda.shared.array((TILE, TILE + 1)", *unlaunched)
    result = cli("lesson", "check", "mine.py", "--size", "0")
    words = " ".join(result.out.split())
    assert result.status == 1 and "blocks of 8 x 8 threads, after its WIDTH" in words
    assert "mine.py:7: Numba will not compile the shape (WIDTH, WIDTH + 1)" in words
    write(*unlaunched, "WIDTH = 8", "WIDTH, THREADS = 8, 256")
    assert "Add a function grid_and_block(m, n)" in refusal("lesson", "check", "mine.py")


def test_a_student_s_kernel_is_drawn_with_what_its_tiles_really_hold(cli):
    write("left[y, x] =", "left[x, y] =")
    assert cli("lesson", "draw", "mine.py", "--html", "page.html").status == 0
    page = Path("page.html").read_text()
    assert "a[0:8, 16:24].T" in page and "b[16:24, 8:16]<" in page


def test_a_folder_becomes_one_table_and_no_file_costs_another_its_row(cli, monkeypatch):
    monkeypatch.setattr("fractalnb.cli.lesson.folder.cores", lambda: 1)
    for student, side in (("ada", 32), ("bo", 64)):
        Path("class", student).mkdir(parents=True)
        Path("class", student, "sizes.py").write_text(f"TILE = {side}")
        write("TILE = 8", "from sizes import TILE", name=f"class/{student}/mine.py")
    Path("class/._ada.py").write_bytes(b"\0")
    Path("class/broken.py").write_text("def (")
    result = cli("lesson", "check", "--rung", "3", "class")
    rows = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.status == 1 and "ada/mine.py PASS 3 right" in rows
    assert any(row.startswith("bo/mine.py FAIL") and "(64, 64)" in row for row in rows)
    assert any(row.startswith("broken.py FAIL broken.py:1: SyntaxError") for row in rows)
    assert rows[-1].startswith("1 of 5 passed")


def test_the_notebook_runs_and_every_result_displays_as_html(cli, monkeypatch):
    monkeypatch.setattr("fractalnb.cli.lesson.usable_gpu", lambda: False)
    monkeypatch.setattr("fractalnb.cli.lesson.checking.compiled", lambda student, target: Compiled())
    monkeypatch.setattr("fractalnb.cli.lesson.tiles._registers", lambda kernel, target: 40)
    assert cli("lesson", "notebook", "--save", "lesson.ipynb").status == 0
    assert Path("lesson.ipynb").read_bytes() == NOTEBOOK.read_bytes()
    cells = ["".join(each["source"]) for each in json.loads(NOTEBOOK.read_bytes())["cells"] if "outputs" in each]
    namespace, shown = {"__name__": "__main__"}, []
    for number, source in enumerate(cells):  # as IPython runs a cell
        name, (*body, last) = f"<cell {number}>", ast.parse(source).body
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
        exec(compile(ast.Module(body, []), name, "exec"), namespace)
        shown.append(eval(compile(ast.Expression(last.value), name, "eval"), namespace))
    idea, untiled, tiled, drawn, barriers, report, tiles, ladder, rows, agreed, plan = shown
    assert untiled.ok and tiled.ok and barriers.ok and agreed.ok and not report.ok
    assert "PASS" in repr(tiled)
    expected = ['type="radio"', "total is a float64", "rung 3", "b[32:48, 16:32]", "wrong: c[", "tile[63 - t]"]
    expected += ["32,768", "<svg", "length 12, leaves of float16[16]", "agrees", "<details>"]
    assert [words for words, value in zip(expected, shown, strict=True) if words not in value._repr_html_()] == []


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (ft.from_lists([[1, 2], [], [3]] * 4, depth=2), [">[1, 2]<", ">[]<", ">2 more<"]),
        (ft.from_dense(np.zeros((2, 3, 4, 5), "float32"), 3), ["float32[5]", "&lt;4 leaves&gt;"]),
        (ft.from_dense(np.zeros((0, 3), "float32"), 1), ["length 0"]),
    ],
)
def test_a_fractal_tensor_displays_a_row_for_each_list(value, words):
    assert [each for each in words if each not in value._repr_html_()] == []
