"""Games that end, take turns or keep their state and infos in less usual ways are read as they are meant."""

import functools

import numpy as np
import pytest
from game_envs import Base, Crowds, Lives, Script
from game_moves import SCRIPT, SMALL, assert_repeats, config_for, moves_of
from insides import bare_trainer
from needs import need_module

import corral

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:This env has no time limit")


class Endless(Base):
    """Step n pays n + 1 to both, and each sees (its seat, n). Nobody ever leaves `agents`."""

    possible_agents = ["a", "b"]
    render_mode = None

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observations(), {agent: {} for agent in self.agents}

    def observations(self):
        return {agent: np.float32([seat, self.steps]) for seat, agent in enumerate(self.possible_agents)}

    def step(self, actions):
        self.steps += 1
        rewards = dict.fromkeys(actions, self.steps)
        terminations, truncations = (dict.fromkeys(actions, False) for _ in range(2))
        return self.observations(), rewards, terminations, truncations, {agent: {} for agent in actions}


class EndsForAll(Endless):
    def __init__(self, ending):
        self.ending = ending

    def step(self, actions):
        result = super().step(actions)
        result[2 if self.ending == "terminated" else 3]["__all__"] = self.steps == 2
        return result


@pytest.mark.parametrize(("ending", "final"), [("terminated", None), ("truncated", 2)])
def test_the_key_for_all_ends_a_parallel_game(ending, final):
    expected = {seat: [(0, 1, 1, ""), (1, 2, final, ending)] for seat in range(2)}
    assert_repeats(moves_of(config_for(lambda: EndsForAll(ending), ppo=SMALL), 1), expected, at_least=4)


@pytest.mark.parametrize(("ending", "final"), [("terminated", None), ("truncated", 3)])
def test_the_key_for_all_ends_a_turn_based_game_and_pays_those_that_wait(ending, final):
    class Ported(Script):
        def move(self, agent, action):
            (self.terminations if ending == "terminated" else self.truncations)["__all__"] = self.moves == 2
            return super().move(agent, action)

    expected = {seat: [(seat, reward, final, ending)] for seat, reward in enumerate([111, 110, 100])}
    assert_repeats(moves_of(config_for(Ported, ppo=SMALL), 1), expected, at_least=2)


def test_a_truncated_agent_without_an_observation_is_valued_where_it_last_moved():
    class Silent(EndsForAll):
        def observations(self):
            return super().observations() if self.steps < 2 else {}

    expected = {seat: [(0, 1, 1, ""), (1, 2, 1, "truncated")] for seat in range(2)}
    assert_repeats(moves_of(config_for(lambda: Silent("truncated"), ppo=SMALL), 1), expected, at_least=4)


@pytest.mark.parametrize(
    ("last", "shown"), [([7, 7], 7), (None, 0), ([7, np.nan], 0), ([7, 7, 7], 0), ({"gone": True}, 0)]
)
def test_a_terminated_agents_final_observation_is_kept_if_it_is_sound(last, shown):
    class Fading(EndsForAll):
        def observations(self):
            return super().observations() if self.steps < 2 else dict.fromkeys(self.agents, last)

    with bare_trainer(config_for(lambda: Fading("terminated"), ppo=SMALL, max_restarts=0)) as trainer:
        fragment = trainer.collect()
    assert fragment.valid.all() and fragment.terminated.sum() == 2 * 4
    assert (fragment.final_observations[0][fragment.terminated] == shown).all()


class WithRewards(Script):
    """It also has the last move's `rewards`, which PettingZoo's conversions read."""

    metadata, render_mode = {}, None

    def step(self, action):
        self.rewards = dict.fromkeys(self.agents, 0.0)
        super().step(action)

    def pay(self, agent, reward):
        self.rewards[agent] = reward
        super().pay(agent, reward)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_only_the_played_moves_of_a_turn_based_game_count_behind_the_parallel_interface(is_wrapped):
    need_module("pettingzoo")
    from pettingzoo.utils import BaseParallelWrapper
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    wrappers = [turn_based_aec_to_parallel, BaseParallelWrapper][: 1 + is_wrapped]
    config = config_for(WithRewards, wrappers=wrappers, ppo=SMALL, limit_outliers=False)
    assert_repeats(moves_of(config, 2), SCRIPT, at_least=2)


def test_a_parallel_game_that_names_an_active_agent_and_shows_all_an_observation_is_refused():
    class Alternating(Endless):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"active_agent": "b"} for agent in actions}

    with pytest.raises(corral.ConfigError, match="name b as the 'active_agent'"):
        moves_of(config_for(Alternating, ppo=SMALL), 1)


def test_a_time_limit_within_a_round_of_a_converted_game_pays_nothing_twice(tmp_path):
    need_module("pettingzoo")
    from pettingzoo.utils.conversions import parallel_to_aec

    config = config_for(
        Endless, wrappers=[parallel_to_aec], max_episode_steps=5, ppo=SMALL, steps=16, out=tmp_path
    )
    assert corral.train(config).metrics["return_mean"] == 1 + 2


@pytest.mark.parametrize("last", [None, lambda self: "the previous actions"])
def test_a_parallel_game_may_have_a_member_named_last(last):
    game = type("Remembers", (EndsForAll,), {"last": last})
    expected = {seat: [(0, 1, 1, ""), (1, 2, None, "terminated")] for seat in range(2)}
    assert_repeats(moves_of(config_for(lambda: game("terminated"), ppo=SMALL), 1), expected, at_least=4)


def final_states(env):
    """What the critic is shown of the state at the games' ends, by the agents that are truncated there."""
    with bare_trainer(config_for(env, ppo=SMALL, central_critic=True, max_restarts=0)) as trainer:
        fragment = trainer.collect()
    return set(fragment.final_observations[1][fragment.ended].max(axis=1).ravel().tolist())


class Leaving(EndsForAll):
    """Its state is the number of steps. Once the agents have left, `afterwards` gives it."""

    def __init__(self, ending, afterwards):
        super().__init__(ending)
        self.afterwards = afterwards

    def state(self):
        return [self.steps] if self.steps < 2 else self.afterwards()


@pytest.mark.parametrize(
    ("afterwards", "shown"), [(lambda: [2], 2), (lambda: [][0], 1), (list, 1), (lambda: [np.nan], 1)]
)
def test_a_truncated_game_shows_its_last_state_or_else_the_one_before(afterwards, shown):
    assert final_states(lambda: Leaving("truncated", afterwards)) == {shown}


def test_a_terminated_game_is_not_asked_for_its_state():
    asked = []
    final_states(lambda: Leaving("terminated", lambda: asked.append(True)))
    assert not asked


def test_a_turn_based_games_last_state_is_read_before_its_agents_are_retired():
    class Counted(Script):
        def state(self):
            return [self.moves * len(self.agents)]

    assert final_states(Counted) == {7 * 2}


def test_a_state_that_is_no_method_is_refused():
    with pytest.raises(corral.ConfigError, match=r"state\(\), which this env does not have"):
        final_states(type("Plain", (Lives,), {"state": np.zeros(3)}))


class TellingLives(Lives):
    """The agents make 5, 2 and 2 moves. Only `early` succeeds, and the others never say that they fail."""

    def step(self, actions):
        *outcomes, _ = super().step(actions)
        infos = {agent: {"costs": {"fuel": 1.0}, "time": self.steps} for agent in actions}
        if outcomes[2].get("early"):
            infos["early"]["is_success"] = True
        return *outcomes, infos


class TellingScript(Script):
    """The agents make 4, 2 and 1 moves, and the last of them leaves at time 4, with the only success."""

    def move(self, agent, action):
        following = super().move(agent, action)
        self.infos = {one: {"costs": {"fuel": 1.0}, "time": self.moves} for one in self.agents}
        if self.moves == 4:
            self.infos["c"]["is_success"] = True
        return following


class TellingCrowds(Crowds):
    def step(self, actions):
        time = np.full(actions.shape, self.steps + 1)
        *outcomes, info = super().step(actions)
        own = {"costs": {"fuel": np.ones(actions.shape)}, "time": time, "is_success": time == [3, 0, 0]}
        return *outcomes, info | ({"final_info": own} if "final_obs" in info else own)


@pytest.mark.parametrize(
    ("env", "fuel", "time"),
    [
        (TellingLives, (5 + 2 + 2) / 3, (5 + 2 + 5) / 3),
        (TellingScript, (4 + 2 + 1) / 3, (7 + 7 + 4) / 3),
        (TellingCrowds, 3, 3),
        (functools.partial(TellingCrowds, mode="NextStep"), 3, 3),
    ],
)
@pytest.mark.parametrize("is_summed", [False, True])
def test_every_agents_infos_count_whenever_it_leaves(env, fuel, time, is_summed, tmp_path):
    rules = ["costs/fuel:sum"] * is_summed
    run = corral.train(config_for(env, ppo=SMALL, steps=16, info_metrics=rules, out=tmp_path))
    scored = corral.evaluate(tmp_path, 2, env=env).info
    for key, expected in {
        "is_success": 1 / 3,
        "time": time,
        **({"costs/fuel": fuel} if is_summed else {}),
    }.items():
        assert run.metrics[f"info/{key}"][0] == pytest.approx(expected)
        assert scored[key] == pytest.approx(expected)


def test_a_call_reaches_a_wrapper_inside_pettingzoos_conversions(tmp_path):
    need_module("pettingzoo")
    from pettingzoo.utils import BaseWrapper
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    class Levels(BaseWrapper):
        def set_level(self, level):
            return level + 1

    config = config_for(WithRewards, wrappers=[Levels, turn_based_aec_to_parallel], ppo=SMALL, out=tmp_path)
    with corral.Training(config) as training:
        assert training.call("set_level", 3) == [4, 4]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["parallel_env", "env"])
def test_multiwalker_trains_with_a_central_critic(kind, tmp_path):
    """Its `state()` raises once a walker has fallen, which ends nearly every early game."""
    pytest.importorskip("Box2D")
    env = f"pettingzoo.sisl.multiwalker_v10:{kind}"
    run = corral.train(config_for(env, central_critic=True, max_restarts=0, steps=2048, out=tmp_path))
    assert run.metrics["episodes"] >= 4 and np.isfinite(run.metrics["value_loss"]).all()
