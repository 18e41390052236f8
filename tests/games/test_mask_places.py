"""A mask is found in the same places, in the same order, by every kind of env. Each env raises on an illegal action."""

import functools

import gymnasium
import numpy as np
import pytest
from game_envs import Base, InTurns, vector
from gymnasium import spaces
from mask_envs import Menu, Menus, draw_masks

import corral

pytestmark = pytest.mark.filterwarnings(
    "error:.*mask:corral.CorralWarning", "ignore:This env has no time limit"
)

AGENTS = ["north", "east", "south"]
OPTIONS = 5
SMALL = {"hidden": (4,), "epochs": 1, "fragment_steps": 8}


def first_update(env, tmp_path, **chosen):
    settings = {"backend": "inline", "threads": 1, "num_envs": 2, "max_restarts": 0, "steps": 16, **chosen}
    return corral.train(corral.Config(env=env, ppo=SMALL, out=tmp_path, **settings))


def assert_keeps_to_masks(env, tmp_path, **chosen):
    """A mask leaves about half of the options, and the env has not raised."""
    assert 0.1 < first_update(env, tmp_path, **chosen).metrics["entropy"][0] < np.log(OPTIONS - 1)


class Dealer(Base):
    """Deals each agent a new mask at every step. `place` says where it shows them."""

    possible_agents = AGENTS

    def __init__(self, place):
        self.place = place
        methods = {
            "method of all": {"action_masks": lambda: self.legal},
            "method of one": {"action_masks": lambda agent: self.legal[agent]},
            "method of the mover": {"action_masks": lambda: self.legal[self.agent_selection]},
            "table": {"action_masks": lambda: np.stack(list(self.legal.values()))},
            "singular method": {"action_mask": lambda agent: self.legal[agent].tolist()},
        }
        vars(self).update(methods.get(place, {}))

    def observation_space(self, agent):
        observed = spaces.Dict(cue=vector(2), action_mask=spaces.MultiBinary(OPTIONS))
        return observed if self.place == "observation" else vector(2)

    def action_space(self, agent):
        return spaces.Discrete(OPTIONS)

    def begin(self, generator):
        self.generator, self.moves = generator, 0
        self.deal()

    def deal(self):
        self.legal = {agent: draw_masks(self.generator, [OPTIONS]) for agent in AGENTS}
        self.infos = {one: {"action_mask": self.legal[one]} if self.place == "info" else {} for one in AGENTS}
        if self.place == "attribute":
            self.action_masks = self.legal

    def observe(self, agent):
        cue = np.zeros(2, np.float32)
        return {"cue": cue, "action_mask": self.legal[agent]} if self.place == "observation" else cue

    def play(self, actions):
        assert all(self.legal[agent][action] for agent, action in actions.items()), "an illegal action"
        self.moves += 1
        self.deal()
        return dict.fromkeys(AGENTS, self.moves == 6)


class AtOnce(Dealer):
    def reset(self, seed=None, options=None):
        self.agents = list(AGENTS)
        self.begin(np.random.default_rng(seed))
        return {agent: self.observe(agent) for agent in AGENTS}, self.infos

    def step(self, actions):
        ended = self.play(actions)
        self.agents = [agent for agent in AGENTS if not ended[agent]]
        return {agent: self.observe(agent) for agent in AGENTS}, {}, ended, {}, self.infos


class ByTurns(Dealer, InTurns):
    def move(self, agent, action):
        self.terminations = self.play({agent: action})
        return AGENTS[self.moves % 3]


class Tables:
    """Batched. `copies` is how many games it has, where that is not for Corral to say."""

    possible_agents = AGENTS
    single_action_space = spaces.Discrete(OPTIONS)

    def __init__(self, num_envs, place, mode="SameStep", copies=None):
        self.num_envs, self.place, self.metadata = copies or num_envs, place, {"autoreset_mode": mode}
        observed = spaces.Dict(cue=vector(2), action_mask=spaces.MultiBinary(OPTIONS))
        self.single_observation_space = observed if place == "observation" else vector(2)
        if place == "table":
            self.action_masks = lambda: self.legal
        if place == "method of all":
            self.action_masks = lambda: {
                agent: self.legal[:, AGENTS.index(agent)] for agent in sorted(AGENTS)
            }

    def reset(self, seed=None, options=None):
        self.generator, self.moves = np.random.default_rng(seed), 0
        return self.deal()

    def deal(self):
        self.legal = draw_masks(self.generator, [OPTIONS], self.num_envs, 3)
        if self.place == "attribute":
            self.action_mask = self.legal
        cue = np.zeros((self.num_envs, 3, 2), np.float32)
        observation = {"cue": cue, "action_mask": self.legal} if self.place == "observation" else cue
        return observation, {"action_mask": self.legal} if self.place == "info" else {}

    def step(self, actions):
        is_reset = self.metadata["autoreset_mode"] == "NextStep" and self.moves % 5 == 4
        assert is_reset or np.take_along_axis(self.legal, actions[..., None], -1).all(), "an illegal action"
        self.moves += 1
        ended = np.full(self.num_envs, self.moves % 5 == 4)
        observation, info = self.deal()
        info |= {"final_obs": observation} if self.metadata["autoreset_mode"] == "SameStep" else {}
        return observation, np.zeros(actions.shape), np.zeros_like(ended), ended, info


class Opaque(Base):
    """A wrapper that hands on nothing but the interface of its kind."""

    possible_agents = AGENTS

    def __init__(self, env):
        self.env = env
        for name in ("reset", "step", "observation_space", "action_space", "last", "observe"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))

    def __getattr__(self, name):
        if name not in ("agents", "agent_selection", "terminations", "truncations"):
            raise AttributeError(name)
        return getattr(self.env, name)


PLACES = ["observation", "info", "attribute", "method of all", "table"]


@pytest.mark.parametrize("wrappers", [[], [Opaque]], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("game", "place"),
    [
        *(
            (game, place)
            for game in (AtOnce, ByTurns)
            for place in (*PLACES, "method of one", "singular method")
        ),
        (ByTurns, "method of the mover"),
    ],
)
def test_a_games_masks_are_used_wherever_it_gives_them(game, place, wrappers, tmp_path):
    assert_keeps_to_masks(functools.partial(game, place), tmp_path, wrappers=wrappers)


@pytest.mark.parametrize("place", ["info", "method of all", "method of the mover"])
def test_a_group_that_does_not_begin_has_its_masks_too(place, tmp_path):
    run = first_update(functools.partial(ByTurns, place), tmp_path, agent_groups={"last": "south"})
    assert run.metrics["entropy/last"][0] < np.log(OPTIONS - 1)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("place", PLACES)
def test_a_batched_games_masks_are_used_wherever_it_gives_them(place, mode, tmp_path):
    assert_keeps_to_masks(functools.partial(Tables, place=place, mode=mode), tmp_path)


@pytest.mark.parametrize("place", ["info", "method of all"])
def test_a_batched_games_masks_may_be_tensors(place, tmp_path):
    import torch

    class OnTorch(Tables):
        def deal(self):
            observation, info = super().deal()
            self.legal = torch.as_tensor(self.legal)
            return torch.as_tensor(observation), dict.fromkeys(info, self.legal)

        def step(self, actions):
            self.legal = self.legal.numpy()
            return super().step(actions.numpy())

    assert_keeps_to_masks(functools.partial(OnTorch, place=place), tmp_path)


@pytest.mark.filterwarnings("ignore:The simulator has 5 envs")
def test_the_idle_games_of_a_larger_simulator_are_played_legally_too(tmp_path):
    assert_keeps_to_masks(functools.partial(Tables, place="info", copies=5), tmp_path)


@pytest.mark.parametrize("env", [functools.partial(AtOnce, "table"), functools.partial(Tables, place="info")])
def test_a_games_masks_can_be_turned_off(env, tmp_path):
    with pytest.raises(corral.SimulatorError, match="an illegal action"):
        first_update(env, tmp_path, action_mask=False)


def test_an_agent_that_the_game_no_longer_lists_among_its_masks_may_do_anything(tmp_path):
    chosen = set()

    class Fallen(AtOnce):
        def play(self, actions):
            chosen.update([actions.pop("south")] if self.moves else [])
            ended = super().play(actions)
            del self.legal["south"]
            return ended

    first_update(lambda: Fallen("attribute"), tmp_path, num_envs=8)
    assert chosen == set(range(OPTIONS))


def in_a_wrapped_vector_env(source):
    return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: Menu(source)] * 2))


@pytest.mark.parametrize("kind", [Menu, Menus, in_a_wrapped_vector_env])
@pytest.mark.parametrize("source", ["observation", "method"])
def test_a_mask_that_a_single_agents_env_declares_is_used_without_asking(kind, source, tmp_path):
    env = functools.partial(kind, source=source)
    assert_keeps_to_masks(env, tmp_path)
    assert corral.evaluate(tmp_path, 2, env=env).mean_length > 2


class KeepsAnAttribute(Menu):
    action_mask = property(lambda self: self.mask)


@pytest.mark.parametrize("is_batched", [False, True])
def test_an_attribute_of_an_inner_env_serves_too(is_batched, tmp_path):
    def single():
        return gymnasium.Wrapper(KeepsAnAttribute("nowhere"))

    env = (lambda: gymnasium.vector.SyncVectorEnv([single] * 2)) if is_batched else single
    assert_keeps_to_masks(env, tmp_path, action_mask=True)


def test_something_else_under_a_masks_name_is_left_alone(tmp_path):
    class Unruled(AtOnce):
        action_masks = "none"

        def action_mask(self, board):
            return board > 0

        def play(self, actions):
            return super().play({})

    run = first_update(lambda: Unruled("nowhere"), tmp_path)
    assert run.metrics["entropy"][0] == pytest.approx(np.log(OPTIONS), abs=0.01)


@pytest.mark.filterwarnings("ignore:The learning rate now falls")
def test_a_run_without_masks_is_resumed_and_scored_without(tmp_path):
    """As is one that was stored when a mask had to be asked for."""
    illegal = []

    class Lenient(AtOnce):
        def play(self, actions):
            illegal.extend(agent for agent, action in actions.items() if not self.legal[agent][action])
            return super().play({})

    first_update(lambda: Lenient("nowhere"), tmp_path)
    for use in (functools.partial(corral.resume, steps=32), functools.partial(corral.evaluate, episodes=2)):
        illegal.clear()
        use(tmp_path, env=lambda: Lenient("table"))
        assert illegal


def test_the_order_of_a_flat_mask_is_told_at_the_start_and_when_one_does_not_fit(tmp_path):
    actions = spaces.Dict(walk=spaces.Discrete(2), aim=spaces.Box(0, 1), kick=spaces.MultiDiscrete([3, 4]))
    actions = spaces.Dict(sorted(actions.items()))
    order = "7 for action['kick'], then 2 for action['walk']"
    assert order in first_update(lambda: Menu("method", actions), tmp_path / "sound").assumed["masks"]
    with pytest.raises(corral.ConfigError) as refusal:
        first_update(lambda: Menu("method", actions, lambda mask: mask[1:]), tmp_path / "short")
    assert order in str(refusal.value)


class FirstPays(gymnasium.Env):
    """Only the first two of four actions are legal, and only the first pays."""

    action_space = spaces.Discrete(4)
    legal = np.array([1, 1, 0, 0], np.int8)

    def __init__(self, place=None):
        self.shown = {"action_mask": self.legal} if place == "observation" else {"cue": self.legal}
        self.observation_space = spaces.Dict(dict.fromkeys(self.shown, spaces.MultiBinary(4)))
        if place == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == 0), True, False, {}


class Halved(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(2)


def mirrored(env):
    return gymnasium.wrappers.TransformAction(env, lambda action: 3 - action, None)


def mirrored_batch(place):
    batch = gymnasium.vector.SyncVectorEnv([lambda: FirstPays(place)] * 2)
    return gymnasium.wrappers.vector.TransformAction(batch, lambda actions: 3 - actions)


@pytest.mark.parametrize("place", ["method", "observation"])
@pytest.mark.parametrize(
    "build",
    [lambda place: mirrored(FirstPays(place)), lambda place: Halved(FirstPays(place)), mirrored_batch],
)
def test_a_mask_from_inside_a_wrapper_that_changes_actions_is_not_put_on_its_actions(build, place, tmp_path):
    run = first_update(lambda: build(place), tmp_path, steps=64)
    assert run.metrics["return_mean"][0] > 0


def test_a_mask_from_outside_such_a_wrapper_is_used(tmp_path):
    def build():
        env = gymnasium.Wrapper(mirrored(FirstPays("method")))
        env.action_masks = lambda: [0, 0, 0, 1]
        return env

    assert first_update(build, tmp_path).metrics["return_mean"][0] == 1


@pytest.mark.parametrize("places", [("method", None), (None, "method")])
def test_a_list_of_envs_of_which_only_some_have_a_mask_is_told_the_way_out(places, tmp_path):
    envs = [functools.partial(FirstPays, place) for place in places]
    with pytest.raises(corral.ConfigError, match="turn action_mask off"):
        first_update(envs, tmp_path / "masked")
    first_update(envs, tmp_path / "unmasked", action_mask=False)


def test_a_mask_method_that_was_never_written_is_refused_at_once(tmp_path):
    class Unwritten(gymnasium.Wrapper):
        def action_masks(self):
            raise NotImplementedError

    config = corral.Config(env="CartPole-v1", wrappers=[Unwritten], backend="inline", out=tmp_path)

    with pytest.raises(corral.ConfigError, match=r"gave no mask.*turn action_mask off"):
        corral.train(config)
    assert not list(tmp_path.glob("incidents/*"))
