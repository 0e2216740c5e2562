"""A slice of the stress run, mostly on the battery's programs."""

import pytest

from tests.fitting.families import FAMILIES, Family, family_of
from tests.fitting.stress import check_seed
from tests.fitting.test_battery import PAIRS, by_cost

# Each of these once failed.
SEEDS = {
    "a slope near its bound in float32": 1344,
    "separation of light rows": 2539,
    "an absent class beside nearly equal columns": 2563,
    "a heavy-tailed column under a weak L1 in float32": 4586,
    "columns equal to ten digits in an open box": 7837,
    "separation within a box": 3287,
    "rows that alone tell two columns apart": 2404,
    "steady gains that are small beside rounding": 2312,
    "an early stride along light rows": 5410,
    "columns equal to ten digits under a kink": 5449,
    "weights that span 1e14 under a kink": 6560,
    "one light row of the other class": 6732,
    "duplicate columns under uneven weights": 5943,
    "a weak penalty on redundant columns": 6389,
    "a weak penalty on duplicate columns": 7240,
    "every row at its kink": 7306,
    "a timestamp in a wide ridge": 8424,
    "rows that miss separation by 1e-10": 8987,
    "free columns that interpolate and separate": 10269,
    "a faint direction among a wide fit's free columns": 10392,
    "a penalty that whitening takes for rounding": 21188,
    "a penalty that whitening blurs": 43249,
    "an offset, and no loss left": 21316,
    "clipped loads": 21468,
    "three rows that a weak penalty all but interpolates": 9830,
}


def first_seeds(family, count):
    first = sum(other.count for other in FAMILIES[: FAMILIES.index(family)])
    return range(first, first + count)


@pytest.mark.parametrize(
    ("name", "kinds"), by_cost(pair for pair in PAIRS if Family(*pair, "float64", 180) in FAMILIES)
)
def test_random_problems(name, kinds):
    for seed in first_seeds(Family(name, kinds, "float64", 180), 15):
        assert not check_seed(family_of(seed), seed)


@pytest.mark.slow
def test_enough_rows_for_bold_steps():
    for seed in range(10):
        check_seed(Family("hinge", "", "float64", 0, rows=1200, columns=6), seed)


@pytest.mark.parametrize("place", [-12, -8, -6, -3])
@pytest.mark.slow
def test_wide_fits_large_supports_and_sampled_ranks(place):
    for seed in first_seeds(FAMILIES[place], 9):
        assert not check_seed(family_of(seed), seed)


@pytest.mark.slow
def test_random_sparse_problems():
    for seed in first_seeds(next(family for family in FAMILIES if family.storage == "sparse"), 20):
        assert not check_seed(family_of(seed), seed)


@pytest.mark.parametrize(
    ("name", "seed"), [pytest.param(family_of(seed).name, seed, id=about) for about, seed in SEEDS.items()]
)
@pytest.mark.slow
def test_hard_problems(name, seed):
    assert not check_seed(family_of(seed), seed)
