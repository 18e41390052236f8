"""The examples that subclass `corral.PPO` are short, and do what plain PPO does not."""

import inspect

import cost_limit
import curiosity
import pytest

import corral


@pytest.mark.parametrize("algorithm", [curiosity.CuriousPPO, cost_limit.LimitedPPO])
def test_the_algorithm_has_under_30_lines(algorithm):
    assert len(inspect.getsourcelines(algorithm)[0]) < 30


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_only_curiosity_opens_the_lock():
    assert curiosity.trained_return(corral.PPO, seed=0) == 0
    assert curiosity.trained_return(curiosity.CuriousPPO, seed=0) > 0.9


def test_only_the_limited_one_keeps_to_its_fuel():
    assert cost_limit.return_and_fuel(corral.PPO, seed=0)[1] > 200
    result, fuel = cost_limit.return_and_fuel(cost_limit.LimitedPPO, seed=0)
    assert fuel <= 25
    assert result > 28  # On that fuel, one speed everywhere earns 31.6, and the best two speeds 39.5.
