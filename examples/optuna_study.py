"""An Optuna study that prunes poor trials early. Needs `pip install optuna`.

python examples/optuna_study.py [TRIALS]
"""

import sys

import optuna

import corral


def objective(trial: optuna.Trial) -> float:
    ppo = {
        "learning_rate": trial.suggest_float("learning_rate", 1e-6, 3e-3, log=True),
        "clip": trial.suggest_float("clip", 0.1, 0.4),
    }
    config = corral.Config(env="CartPole-v1", steps=24_000, log_steps=8000, ppo=ppo)
    with corral.Training(config) as training:
        for run in training:
            trial.report(run.returns[0], run.step)
            if trial.should_prune():
                raise optuna.TrialPruned  # Leaving the block saves the run, and ends its workers.
        return training.evaluate(episodes=5).mean_return


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.optimize(objective, n_trials=int(sys.argv[1]) if len(sys.argv) > 1 else 8)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(
    f"{len(pruned)} trials were pruned. The best return is {study.best_value:.0f}, with {study.best_params}."
)
