"""Attention, lazy layers and `sample()` work in a population as they do for one agent."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn
from toys import Sampled

import corral

pytestmark = pytest.mark.filterwarnings("error:.*batching rule", "ignore::corral.CorralWarning")
SEEN = np.random.default_rng(0).uniform(-1, 1, (5, 8)).astype(np.float32)


def env():
    return Sampled(spaces.Box(-1, 1, (8,), np.float32), spaces.Box(-1, 1, (2,), np.float32))


def trained(folder, **settings):
    section = "algo_settings" if "algo" in settings else "ppo"
    own = {section: {"fragment_steps": 16, "minibatch": 8, "epochs": 1}}
    corral.train(
        corral.Config(env=env, out=folder, steps=32, num_envs=1, backend="inline", **own, **settings)
    )
    return corral.load(folder, member=0, snapshot="last")


@pytest.fixture(autouse=True)
def no_new_process(monkeypatch):
    """The trial in a new process takes seconds, and has a test of its own."""
    monkeypatch.setattr("sys.executable", "false")


class Attending(nn.Module):
    def __init__(self, inputs, outputs=4):
        super().__init__()
        self.block = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(2))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Linear(8, outputs)

    def forward(self, seen):
        tokens = self.block(seen.reshape(-1, 2, 4), mask=self.causal)
        tokens = self.attention(tokens, tokens, tokens)[0][:, None]
        return self.head(nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1))


class Padded(Attending):
    def forward(self, seen):
        is_padding = torch.stack([seen[:, 0] > 2, seen[:, 1] > 0], dim=1)
        return self.block(seen.reshape(-1, 2, 4), src_key_padding_mask=is_padding).flatten(1)


def test_padded_tokens_are_the_same_when_it_acts_as_when_it_learns(tmp_path):
    policy = trained(tmp_path, encoder=Padded)
    np.testing.assert_allclose(policy(SEEN), policy.module().train()(SEEN).detach(), atol=1e-6)


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs=4):
        super().__init__()
        self.layer = nn.GRU(4, outputs, batch_first=True)

    def forward(self, seen):
        return self.layer(seen.reshape(-1, 2, 4))[0][:, -1]


def lazy(inputs, outputs=4):
    return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(outputs))


class Agent(corral.Algorithm):
    learns_from = "fragments"

    def build(self):
        self.actor = nn.Linear(8, 2)

    def act(self, observation):
        return distributions.Normal(self.actor(observation), 0.3)

    def loss(self, batch):
        policy = self.act(batch.next_observation)
        drawn = policy.sample() * distributions.Categorical(logits=policy.mean).sample()[:, None]
        return (self.actor(batch.observation) - drawn).square().mean()


class LazyAgent(Agent):
    def build(self):
        self.actor = lazy(8, 2)
        self.critic = nn.LazyLinear(1)

    def loss(self, batch):
        value = self.critic(torch.cat([batch.observation, batch.action], dim=1))[:, 0]
        self.log(value=value)
        return super().loss(batch) + (value - batch.reward).square().mean()


@pytest.mark.parametrize(
    "code",
    [
        {"encoder": Attending},
        {"encoder": Recurrent},
        {"encoder": lazy},
        {"actor": lazy, "critic": Attending},
        {"algo": Agent},
        {"algo": LazyAgent},
    ],
    ids="+".join,
)
def test_a_member_learns_as_it_would_alone(code, tmp_path):
    alone, member = (trained(tmp_path / str(size), population=size, **code) for size in (1, 2))
    np.testing.assert_allclose(member(SEEN), alone(SEEN), atol=1e-3)


class Drawing(Agent):
    def loss(self, batch):
        three = 3 + 0 * self.actor(batch.observation).repeat(500, 1).detach()
        self.log(
            beta=distributions.Beta(three, 1.0).sample(),
            gamma=distributions.Gamma(three, 2.0).sample(),
            poisson=distributions.Poisson(three).sample(),
            bernoulli=distributions.Bernoulli(three / 10).sample(),
        )
        return super().loss(batch)


def test_other_distributions_draw_around_their_means(tmp_path):
    config = corral.Config(
        env=env,
        algo=Drawing,
        population=2,
        out=tmp_path,
        steps=16,
        num_envs=1,
        backend="inline",
        algo_settings={"fragment_steps": 16, "minibatch": 8, "epochs": 1},
    )
    with corral.Training(config) as training:
        (update,) = training
    for name, mean in {"beta": 0.75, "gamma": 1.5, "poisson": 3, "bernoulli": 0.3}.items():
        np.testing.assert_allclose(update.metrics[name], mean, rtol=0.05)
