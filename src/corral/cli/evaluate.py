"""`corral eval`."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from corral.cli import flags, play
from corral.errors import ConfigError
from corral.terminal import printable

if TYPE_CHECKING:
    from corral.runs.studies import Named
    from corral.training.evaluation.evaluator import Evaluation

_USUAL_EPISODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="Run folders, or a study: a folder of runs. Several are compared.",
    )
    flags.add_snapshot(parser)
    parser.add_argument(
        "--member",
        metavar="M",
        help="A number, or all for statistics over seeds. Default: the best in training, but all in a study.",
    )
    parser.add_argument("--episodes", metavar="N", help="Episodes for each member. Default: 10.")
    parser.add_argument(
        "--sample", action="store_true", help="Score sampled actions, not the most likely ones."
    )
    parser.add_argument("--video", metavar="FILE", help="Record the first episode, as .mp4 or .gif.")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="Print one JSON object.")
    forms.add_argument("--csv", action="store_true", help="Print CSV: a line for each statistic and member.")
    parser.add_argument(
        "--out",
        dest="file",
        metavar="PATH",
        help="Also write the results, as FILE.csv, .tex, .json or .html, or all of these and the figures to a folder.",
    )
    parser.add_argument("--max-episode-steps", dest="eval_max_episode_steps", metavar="N", help="Time limit.")
    overrides = (
        "seed",
        "env",
        "env_kwargs",
        "info_metrics",
        "num_envs",
        "workers",
        "backend",
        "gpus",
        "python",
    )
    flags.add_settings(parser, overrides, show_defaults=False)
    flags.add_trust(parser)
    play.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from corral.runs.studies import named_runs

    named = named_runs(arguments.folders)
    wants_table = arguments.member == "all" or arguments.csv or arguments.file
    is_one_policy = len(named.paths) == 1 and not (named.is_study or wants_table)
    for flag, verb in (("video", "records"), ("against", "plays")):
        if getattr(arguments, flag) is not None and not is_one_policy:
            raise ConfigError(
                f"--{flag} {verb} one member of one run. Leave out --member all, --csv, --out and other runs."
            )
    if arguments.deterministic and arguments.sample:
        raise ConfigError("--deterministic and --sample contradict each other. Drop one of them.")
    if arguments.deterministic and arguments.against is None:
        raise ConfigError(
            "--deterministic is for --against. Any other evaluation takes the most likely actions, unless you "
            "add --sample."
        )
    if arguments.episodes is None and arguments.against is None:
        arguments.episodes = _USUAL_EPISODES
    if arguments.against is not None:
        _play_match(arguments)
    elif is_one_policy:
        _score_one(arguments)
    else:
        _compare(named, arguments)
    return 0


def _play_match(arguments: argparse.Namespace) -> None:
    from corral.storage import to_json
    from corral.training.evaluation import matches

    (folder,) = arguments.folders
    chosen = {
        name: getattr(arguments, name) for name in ("member", "snapshot", "video", "deterministic", "trust")
    }
    games = matches.USUAL_GAMES if arguments.episodes is None else arguments.episodes
    match = matches.play(folder, arguments.against, games, **chosen, **flags.given_settings(arguments))
    if arguments.json:
        print(to_json(dataclasses.asdict(match)))
    else:
        play.print_match(match, arguments.against)


def _score_one(arguments: argparse.Namespace) -> None:
    from corral.runs.folder import RunFolder
    from corral.runs.trust import require_for_evaluation
    from corral.storage import to_json
    from corral.training.evaluation.measures import differ_clearly
    from corral.training.evaluation.scoring import score

    folder = RunFolder.open(arguments.folders[0])
    saved = folder.snapshots.open(arguments.snapshot)
    settings = flags.given_settings(arguments)
    require_for_evaluation(folder, saved, arguments.trust, settings)
    members = [folder.chosen_member(saved, arguments.member)]
    scored = score(
        folder, saved, members, arguments.episodes, settings, _deterministic(arguments), arguments.video
    )
    (result,) = scored.evaluations
    sampled = scored.sampled[0] if scored.sampled and differ_clearly(*scored) else None
    if arguments.json:
        print(to_json(dataclasses.asdict(result) | {"sampled": sampled and dataclasses.asdict(sampled)}))
        return
    _print_evaluation(result)
    if sampled:
        print(f"That is with the most likely actions. With sampled ones (--sample): {_in_words(sampled)}.")
    if result.reason:
        print(printable(result.reason))
    if arguments.member is None and (population := folder.trained_config().population) > 1:
        print(f"It was chosen as the best of {population}. To score them all, add --member all.")


def _deterministic(arguments: argparse.Namespace) -> bool | None:
    return False if arguments.sample else None


def _print_evaluation(result: "Evaluation") -> None:
    from corral.training.evaluation.comparing import capped_in_words

    manner = "" if result.deterministic else ", with sampled actions"
    print(f"Member {result.member} at step {result.step:,}{manner}: {_in_words(result)}.")
    for key, value in result.info.items():
        count = result.info_counts.get(key)
        over = f", over {count} of {result.episodes} episodes" if count else ""
        print(printable(f"  {key}: {value:.4g}{over}"))
    if any(result.failed):
        consequence = "" if all(result.failed) else " Each counts as the worst episode."
        print(f"{result.non_finite} gave a NaN or an infinity, and {result.crashed} crashed.{consequence}")
    if result.capped:
        print(capped_in_words(result.capped))


def _in_words(result: "Evaluation") -> str:
    if all(result.failed):
        return f"no score, because all {result.episodes} episodes failed"
    return (
        f"return {result.mean_return:,.2f} +/- {result.std_return:,.2f} over {result.episodes} episodes "
        f"of {result.mean_length:,.1f} steps on average"
    )


def _compare(named: "Named", arguments: argparse.Namespace) -> None:
    from corral.reporting.outputs import checked_output
    from corral.storage import to_json
    from corral.training.evaluation.comparing import compare

    out = checked_output(arguments.file) if arguments.file else None
    comparison = compare(
        named,
        arguments.episodes,
        arguments.member,
        arguments.snapshot,
        flags.given_settings(arguments),
        _deterministic(arguments),
        arguments.trust,
    )
    if arguments.json:
        each = [
            {"run": run, **dataclasses.asdict(one)}
            for run, one in zip(comparison.runs, comparison, strict=True)
        ]
        print(to_json({**comparison.findings.as_data(), "evaluations": each}))
    elif arguments.csv:
        print(comparison.findings.as_text(".csv"), end="")
    else:
        print(comparison)
    if out:
        comparison.findings.write(out)
