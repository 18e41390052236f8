"""The one list of algorithms."""

from dataclasses import dataclass
from typing import Any

from corral.algorithms.a3c.record import A3C_RECORD
from corral.algorithms.a3c.settings import A3CConfig
from corral.algorithms.dqn.record import DQN_RECORD
from corral.algorithms.dqn.settings import DQNConfig
from corral.algorithms.imitate.record import IMITATE_RECORD
from corral.algorithms.imitate.settings import ImitateConfig
from corral.algorithms.own.record import own_record
from corral.algorithms.ppo.record import APPO_RECORD, PPO_RECORD
from corral.algorithms.ppo.settings import APPOConfig, PPOConfig
from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.sac.record import SAC_RECORD
from corral.algorithms.sac.settings import SACConfig
from corral.algorithms.td3.record import TD3_RECORD
from corral.algorithms.td3.settings import TD3Config
from corral.config.settings import Settings, section

ALGORITHMS = {
    "ppo": PPO_RECORD,
    "appo": APPO_RECORD,
    "sac": SAC_RECORD,
    "a3c": A3C_RECORD,
    "td3": TD3_RECORD,
    "dqn": DQN_RECORD,
    "imitate": IMITATE_RECORD,
}


@dataclass(frozen=True, kw_only=True)
class Sections(Settings):
    """The part of a `Config` that holds each algorithm's settings, under its name."""

    ppo: PPOConfig = section(PPOConfig)
    appo: APPOConfig = section(APPOConfig)
    sac: SACConfig = section(SACConfig)
    a3c: A3CConfig = section(A3CConfig)
    td3: TD3Config = section(TD3Config)
    dqn: DQNConfig = section(DQNConfig)
    imitate: ImitateConfig = section(ImitateConfig)


def record_of(algo: Any) -> AlgorithmRecord:
    """The record for a name above, or for a subclass of `corral.Algorithm`, as the class or as `module:Name`."""
    return ALGORITHMS.get(algo) or own_record(algo)
