"""`run --trace`, `--html` and the drawn stages of `show`."""

import html.parser
import importlib
import json
import re
import runpy
from pathlib import Path

import pytest

from fractalnb import sample_programs
from fractalnb.cli import trace

DOCS = Path(__file__).parents[2] / "docs"
kernels = importlib.import_module("fractalnb.cli.trace.kernels")
reference = importlib.import_module("fractalnb.cli.trace.reference")

ROOTS = """
import numpy as np
import fractalnb as ft

@ft.program
def roots(xss):
    def step(total, x):
        return total + ft.sqrt(x)  # the root

    return ft.map(lambda xs: ft.scan(step, xs), xss)

def inputs(rng, bad=1.0, lengths=(2, 0, 3)):
    values = np.ones((sum(lengths), 4), "float32")
    values[-1:, 2] = float(bad)
    return {"xss": ft.from_lengths(values, np.array(lengths, "int32"))}
"""


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    monkeypatch.setattr(kernels, "COMPILING_SECONDS", -1)


@pytest.fixture
def drawn(cli, monkeypatch):
    """The output of a command that must succeed, with every section drawn."""
    monkeypatch.setenv("FRACTALNB_TRACEBACK", "1")
    Path("roots.py").write_text(ROOTS)

    def run(command):
        result = cli(*command.split())
        assert result.status == 0, result.out + result.err
        return result.out

    return run


def squeezed(text):
    return " ".join(text.split())


def figure(text, label):
    """The numbers in the first row of a table with that label."""
    return [int(cell.replace(",", "")) for cell in re.search(rf"^{label} +([\d, ]+)$", text, re.M)[1].split()]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", sample_programs.names())
@pytest.mark.sampled(7)
def test_every_sample_is_traced(drawn, name):
    """A change to stages, plans or their tables that the trace cannot read fails here."""
    text = drawn(f"show {name} --stage trace --target sm_90")
    assert [line.split(" ─")[0] for line in text.splitlines() if " ───" in line] == list(trace.SECTIONS)
    assert f"{name}.py:" in text.partition("your lines")[2]
    assert max(map(len, text.splitlines())) <= 100


def test_a_derived_form_is_shown_with_its_program(drawn):
    form = "gated_deltanet.py:24"
    found = "a linear recurrence, S = d * S + outer(k, v + k @ S), read as q @ S, goes in chunks of 64 tokens"
    trace, plan, derived = (
        squeezed(drawn(f"show gated_deltanet --stage {stage} --target sm_90 --set dtype=bfloat16"))
        for stage in ("trace", "schedule", "derived")
    )
    assert f"Derived forms {form} {found}" in trace and "scan over chunks, which carries float32[64, 64]" in trace
    assert f"Derived forms: {form}: {found}" in plan and "did not apply" not in plan
    assert derived.startswith(f"# {form}: {found} program gated_deltanet(") and "derived=staged" in derived


@pytest.mark.parametrize(
    ("window", "picture"), [(0, "▒ · · · █ ▒ · · █ █ ▒ · █ █ █ ▒"), (100, "▒ · · · ▒ ▒ · · · ▒ ▒ · · · ▒ ▒")]
)
def test_the_visited_tiles_are_drawn(drawn, window, picture):
    settings = f"--set dtype=bfloat16 --set lengths=9,500 --set window={window}"
    assert f"skipped. {picture} " in squeezed(drawn(f"show attention --stage trace --target sm_90 {settings}"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_stacked_lstm_is_explained(drawn, dtype):
    text = squeezed(drawn(f"show stacked_lstm --stage trace --target sm_90 --set hidden=64 --set dtype={dtype}"))
    assert re.search(r"23 leaves .* xss\[0\] 8 leaves 0-7 .* xss\[1\] 5 leaves 8-12 .* xss\[2\] 10 leaves 13-22", text)
    assert "cell (stacked_lstm.py:9)" in text and "= x @ w" in text and "fold(layer) over ws, us, bs from xs" in text
    assert "11 (1, 0) 1 w_step back h[xs_index, w_step - 1, x_step]" in text
    assert "12 (0, 1) 1 x_step back c[xs_index, w_step, x_step - 1]" in text
    assert "9 def cell(state, x): 10 h, c = state" in text and "def inputs" not in text
    assert "A FractalTensor is" in text and "the loops are fully permutable" in text
    assert "4 control regions" in text and "A first first xss[xs_index][x_step]; h = 0; c = 0" in text
    assert "One sequential loop suffices" in text and "smaller w_step + x_step" in text
    assert "30 cells in 12 steps" in text
    for layer in range(3):
        assert f"{layer} │ {' → '.join(str(layer + time) for time in range(10))} │" in text
    assert re.search(r"┌A─+┬B─+┐ 0 .* ├C─+↓─┼D(─+↓){9}─┤ 1 .* │ ↓ │( ↓){9} │ 2 ", text)
    # At step 5 the sequence of five has left layer 0, but not the layers above.
    assert "5 8 (0,5) 5,18 (1,4) 4,12,17 (2,3) 3,11,16" in text
    assert ("not on tensor cores" in text) == (dtype == "float32")
    assert "(measurement)" not in text


ACCESSES = """
import fractalnb as ft

main = ft.program(lambda xss, ids: ft.map(lambda xs: {access}, xss))
inputs = lambda rng: (ft.from_lists([[], [7] * 6], 2), ft.from_lists([[5, 5], [0]], 2))
"""


@pytest.mark.parametrize(
    ("access", "call", "result"),
    [
        (
            "ft.window(xs, 3, stride=2, padding=(1, 0))",
            "window(xs, size=3, stride=2, dilation=1, padding=(1, 0))",
            "[· 0 1] [1 2 3] [3 4 5] 6 elements → 3 lists of 3",
        ),
        ("ft.shift(xs, ft.length(xs) // 3)", "shift(xs, by=2)", "· · 0 1 2 3"),
        ("ft.map(ft.flatten, ft.chunk(ft.chunk(xs, 2), 2))", "flatten(xss)", "0 1 2 3 2 lists of 2 → 4 elements"),
        ("xs[::-2]", "xs[::-2]", "5 3 1"),
        ("ft.gather(ft.join(xs, ft.range(6)), ids)", "gather(list, ids)", "[5 5] [0]"),
        ("ft.product(xs[:1], ids)", "product(list, ids)", "[(a0 b0) (a0 b1)]"),
    ],
)
def test_an_access_pattern_has_its_sizes_and_a_picture(cli, access, call, result):
    """The elements are equal, so the picture must follow positions and not values."""
    Path("access.py").write_text(ACCESSES.format(access=access))
    text = squeezed(cli("run", "access.py", "--backend", "interp", "--trace").out)
    assert re.search(rf"{re.escape(call)} \(access.py:4\) [^→]* result {re.escape(result)}", text)


def test_the_patterns_inside_an_operation_are_not_the_users(drawn):
    assert "This program uses none" in squeezed(drawn("run roots.py --backend interp --trace"))  # its scan slices


def test_the_source_of_a_gradient_is_the_users(drawn):
    Path("slope.py").write_text("import fractalnb as ft\nslope = ft.grad(lambda x: x * x)\ninputs = lambda rng: (1.0,)")
    text = drawn("show slope.py --stage trace")
    assert "2  slope = ft.grad(lambda x: x * x)" in text and set(re.findall(r"\w+\.py", text)) == {"slope.py"}


def test_varying_distances_are_drawn_and_no_formula_is_cut(drawn, monkeypatch):
    monkeypatch.setattr("fractalnb.cli.rendering.PIPED_COLUMNS", 80)
    text = drawn("show dilated_lstm --stage trace")
    assert "deinterleave(xs, n=4)" in text and "[0 4] [1 5] [2 6] [3 7]" in text
    assert "(0, 3) → (1, 1)" in text  # the second step of dilation 2 has tokens 2 and 3
    formulas = text[text.index("Functions ─") : text.index("Wavefront ─")]
    monkeypatch.setattr("fractalnb.cli.rendering.PIPED_COLUMNS", 1000)
    whole = re.search(r"any x_step +(h.*)", drawn("show dilated_lstm --stage nest"))[1]
    assert "…" not in formulas and len(whole) > 160 and whole in squeezed(formulas)


def test_products_that_share_an_accumulator_keep_their_own_lines(drawn):
    text = squeezed(drawn("show gru --stage nest"))
    lines = (sample_programs.FOLDER / "gru.py").read_text().splitlines()
    for product, distance in ("x @ w", "(1, 0)"), ("h @ u", "(0, 1)"):
        (number,) = (number for number, line in enumerate(lines, 1) if product in line)
        assert f" {number} {distance} " in text


def test_an_obstacle_is_named_at_its_line(drawn):
    assert "One sequential loop does not suffice" in drawn("show bidirectional_lstm --stage nest")
    text = drawn("show bidirectional_lstm --stage schedule")
    assert re.search(r"bidirectional_lstm.py:11: loops not merged into one: .* opposite direction.*\(1, \*\)", text)
    assert "5 2 (0,5) 2,17" in squeezed(text)  # backwards, with the short sequence masked


def test_counts_and_estimates_agree_on_whole_tiles(drawn):
    Path("product.py").write_text(
        "import fractalnb as ft\n"
        "product = ft.program(lambda a, b: a @ b)\n"
        "inputs = lambda rng: tuple(rng.normal(size=(2, 64, 64)).astype('float32'))\n"
    )
    text = drawn("run product.py --backend emulator --trace")
    estimate, count = figure(text, "floating-point operations")
    assert (estimate, count) == (2 * 64**3, 2 * 64**3 + 64**2)  # a zero is added to each sum, to free its register
    assert figure(text, "bytes stored to global memory") == [4 * 64**2] * 2
    estimate, count = figure(text, "bytes loaded from global memory")
    assert 2 * 4 * 64**2 <= estimate <= count <= 1.5 * estimate  # the count has the plan's tables too
    assert re.search(r"traffic +estimate +count", text) and "Nothing here is measured" in squeezed(text)
    assert re.search(r"shared +[\d.]+ KiB for each block \(count\)", text)


def test_registers_come_from_the_assembler(drawn, monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(kernels, "COMPILING_SECONDS", 60)
    Path("double.py").write_text(
        "import fractalnb as ft\ndouble = ft.program(lambda x: x + x)\ninputs = lambda rng: (1.0,)"
    )
    assert re.search(r"registers +\d+ for each thread, none spilled", drawn("show double.py --stage trace"))


def test_the_reference_shows_steps_and_the_first_nan(drawn):
    text = squeezed(drawn("run roots.py --backend interp --trace --set bad=-4"))
    assert "[1] x=[1 1 1 1] → total=[2 2 2 2]" in text
    assert "first NaN computed at element [2]: sqrt(-4) = nan roots.py:8 return total + ft.sqrt(x) # the root" in text
    assert "in map(lambda)[2], scan(step)[2]" in text
    assert "first infinity in an argument: xss[2][2][2]" in squeezed(
        drawn("run roots.py --backend interp --trace --set bad=inf")
    )
    assert "None in any argument or operation" in drawn("run roots.py --backend interp --trace")


def test_a_nan_is_found_in_a_row_that_there_was_no_time_for(drawn, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("fractalnb.interp.observer.time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    monkeypatch.setattr(reference, "SECONDS", 10)
    text = squeezed(drawn("run roots.py --backend interp --trace --set bad=-1 --set lengths=[3]*50"))
    assert "until its 10 s were up" in text and "in map(lambda)[49], scan(step)[2]" in text


@pytest.mark.parametrize("lengths", ["[]", "[0,0]"])
def test_empty_lists_are_traced(drawn, lengths):
    assert "0 leaves" in drawn(f"run roots.py --backend emulator --trace --html page.html --set lengths={lengths}")


def test_large_inputs_are_cut(drawn):
    command = "show stacked_rnn --set hidden=8 --set depth=100 --set lengths=[200]*300"
    text = drawn(f"{command} --stage trace")
    assert "20,000 cells in 299 steps" in text and "xss[299]" in text and len(text.splitlines()) < 300
    drawn(f"{command} --html page.html")
    assert Path("page.html").stat().st_size < 400_000


def test_a_large_program_is_cut(drawn):
    Path("long.py").write_text(
        "import fractalnb as ft\n"
        "@ft.program\n"
        "def long(x):\n"
        "    for _ in range(100):\n"
        "        x = ft.tanh(x) + x\n"
        "    return x\n"
        "inputs = lambda rng: (1.0,)\n"
    )
    assert "The first 48 of 203 nodes" in drawn("show long.py --stage graph")
    assert drawn("show long.py --dot").count("tanh(") == 100


def test_dot_has_the_edges_of_a_recurrence(drawn):
    text = drawn("show stacked_lstm --set hidden=64 --dot")
    assert text.startswith('digraph "stacked_lstm" {') and text.count("{") == text.count("}")
    assert re.search(r'(n\w+) -> \1 \[label="\(1, 0\), \(0, 1\)"\]', text)
    assert set(re.findall(r"\bn\d+_\d+\b", text)) == set(re.findall(r"^ +(n\w+) \[label", text, re.M))


def test_the_page_is_self_contained_and_json_stays_alone(drawn, cli):
    result = cli(*"run rnn_layer --set hidden=16 --backend emulator --trace --json --html page.html".split())
    assert json.loads(result.out)["ok"] and "Wavefront" in result.err
    page = Page("page.html")
    assert "Roofline" in str(page.attributes)
    assert "PASS" in page.text and "def rnn_layer_kernel0(" in page.text and "(count)" in page.text
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))


def test_the_users_text_stays_text(drawn):
    hostile = '[/bold]<script>\x1b[2J"\\'
    source = f"""
import numpy as np
import fractalnb as ft

def step(total, x):
    return ft.log(total - x[{hostile!r}])  # <img src=x onerror=alert(1)> [red]\x1b]0;title\x07
step.__name__ = {hostile!r}

@ft.program
def main(xs):
    return ft.scan(step, xs, init=0.0)

inputs = lambda rng: ({{{hostile!r}: ft.from_lists([1.0, 2.0], 1)}},)
"""
    Path("[b]<i>&.py").write_text(source)
    commands = ["run [b]<i>&.py --backend emulator --trace --html page.html", "show [b]<i>&.py --dot"]
    commands += [f"show [b]<i>&.py --stage {stage}" for stage in ("ir", "graph", "nest", "schedule", "tile")]
    outputs = [drawn(command) for command in commands]
    assert not any(character in text for text in outputs for character in "\x1b\x07")
    page = Page("page.html")
    assert page.tags.isdisjoint({"script", "img", "i"})
    for text in outputs[0], page.text:
        assert "[/bold]<script>\\x1b[2J" in text and "[b]<i>&.py:6" in text and "<img src=x" in text
    assert '"' not in re.sub(r'"(\\.|[^"\\\n])*"', "", outputs[1])


@pytest.mark.parametrize("columns", [30, 80])
def test_a_narrow_terminal_is_never_overrun(drawn, monkeypatch, columns):
    monkeypatch.setattr("fractalnb.cli.rendering.PIPED_COLUMNS", columns)
    assert max(map(len, drawn("show grid_rnn --stage trace").splitlines())) == columns


def test_a_section_that_fails_costs_nothing_else(cli, monkeypatch):
    monkeypatch.setitem(trace.SECTIONS, "Dependences", lambda work: {}["a new kind"])
    result = cli(*"run rnn_cell --backend interp --trace".split())
    assert result.status == 0 and "cannot be drawn: KeyError('a new kind')" in result.out
    assert "Reference" in result.out and "PASS" in result.out


def test_bad_usage_is_refused(refusal):
    assert "there is no folder" in refusal("run", "rnn_cell", "--html", "missing/page.html")
    assert "it is a folder" in refusal("show", "rnn_cell", "--html", ".")
    assert "--dot" in refusal("show", "rnn_cell", "--dot", "--stage", "ptx")


@pytest.mark.gpu
def test_a_gpu_adds_measured_times(drawn):
    text = drawn("run matmul --backend cuda --trace --html page.html")
    times = re.findall(r"^time +([\d,.]+) us \(measurement\)", text, re.M)
    assert len(times) == text.count("your lines") and all(float(time.replace(",", "")) > 0 for time in times)
    assert "TFLOP/s of the estimated operations" in Page("page.html").text


def test_the_readmes_picture_is_current():
    def words(svg):
        return squeezed(" ".join(re.findall(r">([^<]*)</text>", svg)).replace("─", ""))

    drawn = runpy.run_path(str(DOCS / "picture.py"))["picture"]()
    assert words(drawn) == words((DOCS / "trace.svg").read_text(encoding="utf-8")), "run `python docs/picture.py`"


def test_the_loop_of_attention_is_drawn_as_one_inside_a_task(drawn):
    text = squeezed(drawn("show attention --stage nest --set dtype=float16 --set window=9").partition("Dependences")[2])
    assert "tile_step sequential a loop in each task" in text and "each task loops by itself" in text
    assert "(*)" not in text


def test_slow_places_stand_apart_from_the_rewrites_that_need_no_action(drawn):
    text = squeezed(drawn("show bigbird --stage trace"))
    slow, _, others = text.partition("Slow places")[2].partition("Rewrites that did not apply")
    assert "goes through memory" in slow and "not packed" not in slow and "not packed" in others
    assert "keys, at a computed index" in text
