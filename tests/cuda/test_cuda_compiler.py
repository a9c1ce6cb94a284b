"""The structure of compiled kernels, and the errors for wrong ones. None of this needs a GPU."""

import dataclasses
import functools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from instruction_cases import NAMES, make_case
from instruction_harness import make_kernel

import fractalnb.cuda
from fractalnb.cuda.compile.compiler import assemble, compile_ptx
from fractalnb.data.errors import DeviceError
from fractalnb.isa.targets import TARGETS, find_target, target_for

COMPILED = [
    *("arithmetic-uint32", "arithmetic-float32", "casts-float32", "mathematics-float32", "powers-float32", "quick"),
    *("rounding-float32-sm_75", "rounding-float64-sm_80", "shapes", "movement-bool", "movement-float16"),
    *("movement-bfloat16-sm_75", "fma-float32-8-8-32", "fma-float32-1-4-64", "fma-float64-4-4-8", "shuffles"),
    *("named_barriers", "ticket_chain", "copies-sm_80", "boxes", "pairs"),
    *("wgmma-float16-256-1", "wgmma-bfloat16-64-0"),
    *("gathering_shuffles", "warp_products-float16-1", "warp_products-tf32-0", "wgmma_in_tf32", "chained-float16"),
    *("bits", "inverted", "unpacked-float16"),
]
WITH_FLOAT64 = {"casts-float32", "shapes"}
FLOATS = {"x": np.zeros(1, np.float32), "n": np.int32(0)}


@functools.cache
def compiled(name):
    kernel = make_case(name).kernel
    text = compile_ptx(kernel)
    return text, assemble(kernel, text)


def test_the_compiled_cases_use_every_documented_function():
    from fractalnb.cuda.intrinsics import ptx, tile

    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    used = set(re.findall(r"\b(?:tile|ptx)\.\w+", "".join(make_case(name).body for name in COMPILED)))
    assert set(COMPILED) <= set(NAMES)
    for library, module in ("tile", tile), ("ptx", ptx):
        section = page.split(f"## `{library}`")[1].split("\n## ")[0]
        cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        names = re.findall(r"\w+", re.sub(r"\(.*?\)", "", cells))
        assert len(names) > 20
        assert [name for name in names if not hasattr(module, name) or f"{library}.{name}" not in used] == []


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.sampled(9)
def test_a_case_stays_in_registers(name):
    text, assembled = compiled(name)
    assert assembled.cubin.startswith(b"\x7fELF")
    assert assembled.registers > 0
    assert assembled.spill_bytes == 0
    assert not re.search(r"warning|Performance Loss|injected", assembled.log)
    if "tile.sin" not in make_case(name).body:  # libdevice reduces a huge angle with a table, a stack and float64
        assert assembled.stack_bytes == 0
        assert ".nc" not in text
        assert ".f64" not in text or "float64" in name or name in WITH_FLOAT64


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_wait_acquires_only_once_where_ptx_has_the_fence_for_that(target):
    kernel = make_kernel("ptx.wait_count(x, 0, n)", {"x": np.zeros(1, np.int32), "n": np.int32(0)}, target=target)
    text = compile_ptx(kernel)
    version = float(re.search(r"\.version (\S+)", text)[1])
    once = ["ld.relaxed", "fence.acquire"] if target == "sm_90" and version >= 8.7 else ["ld.acquire"]
    assert re.findall(r"(\w+\.\w+)\.gpu", text) == once
    assert assemble(kernel, text).registers


def test_runs_move_as_vectors():
    text, _ = compiled("movement-float16")
    for suffix, count in ("v4.b32", 4), ("v2.b32", 8), ("u16", 32):
        assert text.count(f"ld.global.{suffix}") == text.count(f"st.global.{suffix}") == count
    assert "cvt.rn.f16x2.f32" in text
    assert " bra" not in text


@pytest.mark.parametrize(
    ("value", "roundings"),
    [
        ("loaded", 0),
        ("loaded * 2", 4),
        ('ptx.regroup(loaded * 2, "float16")', 4),
        ('ptx.regroup(loaded, "bfloat16")', 4),
    ],
)
def test_halves_are_not_widened_only_to_be_rounded_again(value, roundings):
    body = f"""
        index = cuda.threadIdx.x * 8 + tile.across(8, 8, 8)
        loaded = tile.load(x, index, True, 8)
        tile.store(x, index + 256, {value}, True, 8)
    """
    text = compile_ptx(make_kernel(body, {"x": np.zeros(1, np.float16)}))
    assert text.count("cvt.rn.f16x2.f32") == roundings


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_what_is_fetched_may_lie_at_one_place_for_all_steps(dtype):
    body = """
        steps = tile.down(4, 1, 1)
        tile.store(x, steps + 8, tile.fetch(x, 3, steps < n, 1) + tile.fetch(x, 2, n > 0, 1), True, 1)
    """
    assert "ld.global" in compile_ptx(make_kernel(body, {"x": np.zeros(1, dtype), "n": np.int32(0)}))


def test_packed_halves_can_meet_computed_values():
    assert compiled("joined_halves-float16")[1].spill_bytes == 0


def test_a_row_of_accesses_shares_one_address_register():
    body = """
        index = (tile.down(2, 1, 8) + cuda.blockIdx.x) * n + tile.across(16, 2, 8) + cuda.threadIdx.x * 2
        tile.store(x, tile.cast(index, int64) + 4096, tile.load(x, index, True, 2) * 0.1, index < n, 2)
    """
    text = compile_ptx(make_kernel(body, FLOATS))
    loads = re.findall(r"^\s*ld\.global\.v2\.b32 .*\[(%\w+)\+(\d+)\]", text, re.MULTILINE)
    stores = re.findall(r"@wanted st\.global\.v2\.b32 \[(%\w+)\+(\d+)\]", text)
    for accesses in loads, stores:
        assert len({register for register, _ in accesses}) == 2
        assert [int(offset) for _, offset in accesses] == [*range(0, 256, 32)] * 2
    assert ".f64" not in text


def test_fma_reads_its_tiles_as_vectors():
    text, assembled = compiled("fma-float32-8-8-32")
    assert set(re.findall(r"ld\.shared\S*", text)) == {"ld.shared.v4.f32"}
    assert text.count("fma.rn.f32") == 16 * text.count("ld.shared") > 0
    assert assembled.static_shared_bytes == 4 * (64 * 36 + 32 * 32)


def test_a_hopper_kernel_gets_its_registers_and_its_maps():
    text, assembled = compiled("wgmma-float16-256-1")
    assert ".target sm_90a" in text
    assert text.count("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16") % 4 == 0
    assert re.search(r"\.param \.align 64 \.b8 \w+\[128\]\s*\)", text)
    assert assembled.registers == 168  # the whole register file, which setmaxnreg then deals out


def test_spills_are_counted():
    body = """
        index = tile.across(64, 1, 1024) + cuda.threadIdx.x
        held = tile.load(x, index, True, 1)
        cuda.syncthreads()
        tile.store(x, index + n, held, True, 1)
    """
    kernel = make_kernel(body, FLOATS, threads=1024, blocks_per_processor=2)
    assembled = assemble(kernel, compile_ptx(kernel))
    assert assembled.registers <= 32
    assert assembled.spill_bytes > 0


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_compiles_to_the_same_text_twice(target):
    from cuda.bindings import nvrtc

    kernel = dataclasses.replace(make_case("quick").kernel, target=target)
    text = compile_ptx(kernel)
    if int(target.removeprefix("sm_")) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        with pytest.raises(DeviceError, match="the installed CUDA compiler does not know that GPU"):
            assemble(kernel, text)
        return
    assert f".target {target}\n" in text
    assert text == compile_ptx(kernel)
    assert f"for '{target}'" in assemble(kernel, text).log


def test_a_kernel_assembles_only_for_gpus_that_can_run_it():
    old, hopper = make_case("quick").kernel, make_case("wgmma-bfloat16-64-0").kernel
    assert "for 'sm_90'" in assemble(old, compiled("quick")[0], (9, 0)).log
    for capability in (8, 9), (10, 0):
        with pytest.raises(DeviceError, match="a kernel for sm_90 cannot run on this GPU"):
            assemble(hopper, compiled("wgmma-bfloat16-64-0")[0], capability)


def test_targets_are_found_by_name_and_by_capability():
    shared = {64: [75], 163: [80, 87], 99: [86, 88, 89, 120, 121], 227: [90, 100, 101, 103, 107, 110]}
    for size, number in ((size, number) for size, numbers in shared.items() for number in numbers):
        found = target_for(divmod(number, 10))
        assert (found.name, found.shared_bytes, found.has_wgmma) == (f"sm_{number}", size << 10, number == 90)
    assert target_for((13, 0)).name == "sm_121"
    with pytest.raises(DeviceError, match=r"7\.0, but 7\.5 is needed"):
        target_for((7, 0))
    with pytest.raises(DeviceError, match=r"'sm_91'.*sm_75, sm_80"):
        find_target("sm_91")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tile.load(x, tile.across(8, 8, 8), True, 8)", "tile.load: a run of 8 float32 is not a vector"),
        ("tile.across(n, 1, 1)", "tile.across: COUNT must be a literal"),
        ("tile.across(2, 1, 1) + tile.full(1, 2, 0.0)", "differ in dtype"),
        ("tile.across(2, 1, 1) * tile.across(3, 1, 1)", "do not broadcast"),
        ("tile.quick_exp(float64(n))", "does not take float64"),
        ("ptx.wgmma_commit()", "wgmma_commit needs sm_90, not sm_80"),
        ("ptx.copy_wait()", "takes 1 arguments, but got 0"),
        ("x + 1", "TypingError"),
    ],
)
def test_a_wrong_kernel_gets_a_short_error_with_its_line(line, message):
    with pytest.raises(DeviceError, match=message) as caught:
        compile_ptx(make_kernel(line, FLOATS, target="sm_80"))
    assert str(caught.value).splitlines()[1:] == [f"  line 7: {line}"]


def test_a_tensor_map_must_exist():
    with pytest.raises(DeviceError, match="uses tensor map 2, but has 2"):
        compile_ptx(make_kernel("ptx.tma_load(0, ptx.tensor_map(2), 0, 0, 0, 0)", {}, tensor_maps=2))


def test_bad_ptx_gets_the_message_of_ptxas():
    with pytest.raises(DeviceError, match=r"(?s)does not assemble for sm_75.*ptxas"):
        assemble(make_case("quick").kernel, compiled("quick")[0].replace("ex2.approx", "ex3.approx"))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fractalnb.cuda.intrinsics", None)
    monkeypatch.delattr(fractalnb.cuda, "intrinsics", raising=False)
    with pytest.raises(DeviceError, match=r"pip install 'fractalnb\[cuda13\]'"):
        compile_ptx(make_kernel("pass", {}))
