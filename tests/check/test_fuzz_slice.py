"""A quick slice of the fuzzer's seeds agrees with the reference, and would not if the compiler had a fault."""

import pytest
from planted_faults import PLANTED

from fractalnb.check.fuzz import generator
from fractalnb.check.fuzz.campaign import Trials
from fractalnb.check.fuzz.generated import Differentiated, Generated
from fractalnb.check.fuzz.respelled import PLANS, Respelled
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.skeleton import walk
from fractalnb.transform.pipeline import optimize

# The last three draw an empty list of weights for tensor cores, a loop with no init, and an update of an empty tensor.
SLICE = [*range(60), 995, 2771, 1_640_970]


@pytest.fixture(autouse=True)
def programs_are_traced_afresh():
    """A trace that another test made would come with that test's kernels."""
    generator.load.cache_clear()


@pytest.mark.parametrize("seed", SLICE)
def test_a_generated_program_agrees(seed):
    outcome = Trials(Generated(), ["cpu", "emulator"]).run(seed)
    finding = outcome.finding
    assert not outcome.inconclusive
    assert finding is None, f"{finding.message}\nShrink it with: fractalnb fuzz --seed {seed} --count 1"


@pytest.mark.parametrize("first", [generator.LINEAR_SEEDS, generator.PAIR_SEEDS])
def test_generated_affine_steps_and_reductions_over_pairs_get_their_fast_forms(first):
    calls = [generator.load(generator.generate(first + number))[1] for number in range(2, 6)]
    derived = (optimize(call.function, Schedule()) for call in calls)
    assert all(any("form" in each.attributes for each in walk(function.body)) for function in derived)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SLICE[:20])
def test_a_generated_program_agrees_on_the_gpu(seed):
    outcome = Trials(Generated(), ["cuda"]).run(seed)
    assert outcome.finding is None and not outcome.inconclusive


@pytest.mark.parametrize("name", PLANTED)
def test_the_slice_finds_a_planted_fault(name, monkeypatch):
    plant, backend, likely = PLANTED[name]
    plant(monkeypatch)
    trials = Trials(Generated(), [backend])
    findings = (trials.run(seed).finding for seed in sorted(SLICE, key=lambda seed: seed != likely))
    finding = next(filter(None, findings), None)
    assert finding is not None, "no seed of the slice shows it"
    # Any other exception would mean that the plant no longer fits the compiler.
    assert finding.kind.startswith(("wrong", "hazard", "PlanError")), finding.message


# A number stored in place, which every thread had read; a maximum of products that were never rounded; a row stage
# that needed its own later steps; a chain that computed a value again from what was never stored.
@pytest.mark.parametrize("seed", [*range(4), 281, 738, 3089, 3826])
def test_a_generated_gradient_agrees(seed):
    outcome = Trials(Differentiated(), ["cpu", "emulator"]).run(seed)
    finding = outcome.finding
    assert not outcome.inconclusive
    assert finding is None, f"{finding.message}\nShrink it with: fractalnb fuzz --gradients --seed {seed} --count 1"


@pytest.mark.parametrize("seed", [*range(6), 36])
def test_two_spellings_get_like_plans(seed):
    finding = Trials(Respelled(Generated()), [PLANS, "cpu"]).run(seed).finding
    assert finding is None, f"{finding.message}\nShrink it with: fractalnb fuzz --spellings --seed {seed} --count 1"
