"""`corral eval`."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from corral.cli import flags, play
from corral.errors import ConfigError
from corral.terminal import printable

if TYPE_CHECKING:
    from corral.report.results import Result
    from corral.training.evaluator import Evaluation

_USUAL_EPISODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="Run folders. Several are compared.")
    flags.add_snapshot(parser)
    parser.add_argument(
        "--member",
        metavar="M",
        help="A number, or all for statistics over seeds. Default: the best in training.",
    )
    parser.add_argument("--episodes", metavar="N", help="Episodes for each member. Default: 10.")
    parser.add_argument("--video", metavar="FILE", help="Record the first episode, as .mp4 or .gif.")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="Print one JSON object.")
    forms.add_argument("--csv", action="store_true", help="Print CSV: a line for each statistic and member.")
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
    play.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    is_one_policy = len(arguments.folders) == 1 and arguments.member != "all" and not arguments.csv
    for flag, verb in (("video", "records"), ("against", "plays")):
        if getattr(arguments, flag) is not None and not is_one_policy:
            raise ConfigError(
                f"--{flag} {verb} one member of one run. Leave out --member all, --csv and other runs."
            )
    if arguments.deterministic and arguments.against is None:
        raise ConfigError(
            "--deterministic is for --against. Any other evaluation takes the most likely actions."
        )
    if arguments.episodes is None and arguments.against is None:
        arguments.episodes = _USUAL_EPISODES
    if is_one_policy:
        _judge_one(arguments)
    else:
        _compare(arguments)
    return 0


def _judge_one(arguments: argparse.Namespace) -> None:
    """By its return, or by a match if there is an opponent."""
    from corral.storage import to_json
    from corral.training import matches
    from corral.training.evaluation import evaluate

    (folder,) = arguments.folders
    chosen = {name: getattr(arguments, name) for name in ("member", "snapshot", "video")}
    chosen |= flags.given_settings(arguments)
    result: Evaluation | matches.Match
    if arguments.against is None:
        result = evaluate(folder, arguments.episodes, **chosen)
    else:
        games = matches.USUAL_GAMES if arguments.episodes is None else arguments.episodes
        result = matches.play(
            folder, arguments.against, games, deterministic=arguments.deterministic, **chosen
        )

    if arguments.json:
        print(to_json(dataclasses.asdict(result)))
    elif isinstance(result, matches.Match):
        play.print_match(result, arguments.against)
    else:
        _print_evaluation(result)
        if arguments.member is None:
            _tell_of_other_members(folder)


def _print_evaluation(result: "Evaluation") -> None:
    print(
        f"Member {result.member} at step {result.step:,}: return {result.mean_return:,.2f} "
        f"+/- {result.std_return:,.2f} over {result.episodes} episodes of {result.mean_length:,.1f} steps on average."
    )
    for key, value in result.info.items():
        print(printable(f"  {key}: {value:.4g}"))
    _tell_of_capped(result.capped)


def _tell_of_other_members(folder: str) -> None:
    from corral.runs.folder import RunFolder

    members = RunFolder.open(folder).trained_config().population
    if members > 1:
        print(f"It was chosen as the best of {members}. To score them all, add --member all.")


def _compare(arguments: argparse.Namespace) -> None:
    from corral.report import results
    from corral.storage import to_json
    from corral.training.comparing import compare

    found, evaluations = compare(
        arguments.folders,
        arguments.episodes,
        arguments.member,
        arguments.snapshot,
        flags.given_settings(arguments),
    )
    if arguments.json:
        each = [{"run": name, **dataclasses.asdict(one)} for name, one in evaluations]
        print(to_json({"results": results.as_data(found), "evaluations": each}))
    elif arguments.csv:
        print(results.as_csv(found), end="")
    else:
        _print_results(found)
        episodes = evaluations[0][1].episodes
        print(f"Each member played {episodes} episode{'s' * (episodes > 1)}.")
        for sentence in results.explanations(found):
            print(sentence)
        _tell_of_capped(sum(one.capped for _, one in evaluations))


def _print_results(found: Sequence["Result"]) -> None:
    from corral.report.statistics import number

    of_returns = [result for result in found if result.measure == found[0].measure]
    _print_table(
        [
            {"Run": score.run.name, "Member": str(score.member), "Return": number(score.value)}
            for result in of_returns
            for score in result.scores
        ]
    )
    groups = [result.group for result in of_returns]
    _print_table(
        [
            {"Setting": key} | {f"{group.name} ": str(group.differences[key]) for group in groups}
            for key in groups[0].differences
        ]
    )
    _print_table([result.cells() for result in found])


def _print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Without the columns that are empty."""
    if not rows:
        return
    headings = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    lines = [headings, *([row[name] for name in headings] for row in rows)]
    lines = [[printable(cell).replace("\n", " ") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print()


def _tell_of_capped(episodes: int) -> None:
    from corral.training.evaluator import STEP_CAP

    if episodes:
        print(
            f"{episodes} episodes were stopped at {STEP_CAP:,} steps. Set a limit with --max-episode-steps."
        )
