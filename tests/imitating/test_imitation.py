"""A student learns what its teacher or its demonstrations show, from its own part of the observation."""

import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from imitation_envs import Glimpse, best_for_glimpse, mirror_of_glimpse
from mask_envs import Menu, Workbench
from minari_files import played, write_dataset, write_episodes
from senses import FindTheSquare, Recall
from toys import MatchTheCue

import corral

QUICK = {"fragment_steps": 8, "hidden": (32,), "learning_rate": 1e-2}
SMALL_MEMORY = {"memory": "gru", "memory_size": 16}


def score(folder, **settings):
    return corral.evaluate(folder, 64, backend="inline", **settings).mean_return


def rows(folder):
    timings = ("time", "steps_per_s", "simulation_share", "learning_share")
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key not in timings} for line in lines]


def test_a_student_remembers_what_only_its_teacher_still_sees(teacher, student):
    assert score(student) > 0.95 * score(teacher) > 3.5
    assert rows(student)[-1]["action_error"] < 0.03

    policy = corral.load(student)
    first = policy({"policy": np.float32([0.5, 1])})
    later = policy({"policy": np.float32([0, 0])})
    assert [*first, *later] == pytest.approx([4.5, 4.5], abs=0.15)


def test_a_students_critic_knows_what_it_earns(student):
    assert rows(student)[-1]["explained_variance"] > 0.7


@pytest.mark.filterwarnings("ignore:The (low|high) of action")
def test_a_teachers_actions_keep_their_units_under_other_bounds(teacher, imitate, tmp_path):
    settings = {"env_kwargs": {"low": -4.0, "high": 4.25}, "read_as": {"critic": "vector"}, "imitate": QUICK}
    policy = corral.load(imitate(tmp_path, teacher=teacher, steps=4000, **settings))
    seen = {"policy": np.zeros((2, 2), "f4"), "critic": np.float32([[99.5], [100.9]])}
    assert policy(seen)[:, 0] == pytest.approx([3.5, 4.25], abs=0.15)


def test_a_teacher_of_another_algorithm_teaches_choices(train, imitate, tmp_path):
    dqn = {"hidden": (16,), "warm_up_steps": 200, "gamma": 0.0, "learning_rate": 1e-2}
    teacher = train(tmp_path / "teacher", MatchTheCue, algo="dqn", steps=1000, dqn=dqn)
    student = imitate(tmp_path / "student", MatchTheCue, teacher=teacher, steps=3000, imitate=QUICK)
    assert score(student) == 4
    assert rows(student)[-1]["agreement"] == 1
    # It can still try the other options.
    assert corral.load(student).distribution(10).probs.min() > 1e-3


def test_memory_is_learned_from_demonstrations_and_then_taught(imitate, tmp_path):
    env = Recall()
    dataset = write_dataset(tmp_path / "recall-v0", env, lambda _: env.cue, 30)
    settings = {"steps": 3000, "imitate": QUICK, "memory_size": 16}
    first = imitate(tmp_path / "first", Recall, demonstrations=dataset, memory="gru", **settings)
    second = imitate(tmp_path / "second", Recall, teacher=first, memory="lstm", population=2, **settings)
    assert score(first) == score(second, member=0) == score(second, member=1) == 1


def test_mixed_actions_are_learned_from_demonstrations_and_then_taught(imitate, tmp_path):
    def best(cue):
        first, second = cue.astype(int)
        aim = np.float32([1 + first / 2, 2 * second])
        return {"aim": aim, "gear": (first, np.array(3, "i2")), "tools": np.array([0, 2 + second])}

    dataset = write_dataset(tmp_path / "bench-v0", Workbench(), best, 24)
    first = imitate(tmp_path / "first", Workbench, demonstrations=dataset, steps=2000, imitate=QUICK)
    second = imitate(tmp_path / "second", Workbench, teacher=first, steps=2000, imitate=QUICK, population=2)
    assert score(first) > 3.9 and score(second) > 3.9


def test_only_legal_actions_are_taught(train, imitate, tmp_path):
    ppo = {"fragment_steps": 16, "learning_rate": 1e-2, "hidden": (16,)}
    teacher = train(tmp_path / "teacher", Menu, action_mask=True, steps=4000, ppo=ppo)
    student = imitate(
        tmp_path / "student", Menu, action_mask=True, teacher=teacher, steps=2000, imitate=QUICK
    )
    assert score(student) == 5
    with pytest.raises(corral.ConfigError, match="teacher was trained with action masks"):
        imitate(tmp_path / "unmasked", Menu, action_mask=False, teacher=teacher)


def test_pictures_are_learned_from_demonstrations_and_then_taught(imitate, tmp_path):
    env = FindTheSquare()
    dataset = write_dataset(tmp_path / "squares-v0", env, lambda _: env.answer, 16, jpeg_encoding=False)
    settings = {"steps": 512, "channels": (4,), "imitate": {"fragment_steps": 4}}
    first = imitate(tmp_path / "first", FindTheSquare, demonstrations=dataset, **settings)
    second = imitate(tmp_path / "second", FindTheSquare, teacher=first, **settings)
    assert score(first) == score(second) == 1


def test_mirror_images_teach_the_side_that_no_demonstration_shows(imitate, tmp_path):
    episodes = [played(Glimpse(), best_for_glimpse, seed) for seed in range(40)]
    one_side = [episode for episode in episodes if episode["actions"][0] > 4]
    dataset = write_episodes(tmp_path / "right-v0", Glimpse(), one_side)
    settings = {"symmetry": mirror_of_glimpse, "steps": 4000, "imitate": QUICK, **SMALL_MEMORY}
    policy = corral.load(imitate(tmp_path / "run", demonstrations=dataset, **settings))
    actions = [policy({"policy": np.float32(seen)})[0] for seen in ([-0.8, 1], [0, 0])]
    assert actions == pytest.approx([3.2, 3.2], abs=0.15)


def test_demonstrations_need_not_hold_what_only_the_critic_reads(imitate, tmp_path):
    env = Glimpse(with_critic=False)
    dataset = write_dataset(tmp_path / "glimpse-v0", env, lambda _: np.float32([4 + env.mark]), 40)
    student = imitate(tmp_path / "run", demonstrations=dataset, steps=4000, imitate=QUICK, **SMALL_MEMORY)
    assert score(student) > 3.7


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_student_learns_beside_a_batched_simulator_with_its_tasks_networks(
    device, train, imitate, tmp_path
):
    task = {"origin": "rsl_rl", "actor_groups": ["a"], "critic_groups": ["b"]}
    task["ppo"] = {
        "hidden": [8],
        "activation": "elu",
        "fragment_steps": 6,
        "initial_deviation": 1.0,
        "clip": 0.3,
    }
    settings = {"env": "tensor_toys:Grouped", "env_kwargs": {"device": device, "task": task}, "num_envs": 64}
    settings |= {"device": device, "loop": "worker"}
    read_as = {"a": "ignored", "c": "vector"}
    teacher = train(tmp_path / "teacher", read_as=read_as, steps=384, memory="gru", memory_size=4, **settings)
    student = imitate(
        tmp_path / "student",
        teacher=teacher,
        steps=3840,
        imitate={"learning_rate": 1e-2},
        **settings | SMALL_MEMORY,
    )
    assert rows(student)[-1]["action_error"] < 0.03

    with corral.Training(
        corral.Config(init=student, out=tmp_path / "tuned", backend="inline", **settings)
    ) as tuned:
        seen = {"a": np.float32([0.5])}
        assert tuned.policy()(seen) == corral.load(student)(seen)
        assert tuned.policy().distribution(seen).stddev.item() == pytest.approx(0.15)
        assert (tuned.config.ppo.clip, tuned.config.ppo.hidden) == (0.3, (8,))


def test_a_new_worker_gets_the_teacher_again(train, imitate, tmp_path):
    settings = {"env": "tensor_toys:Aiming", "num_envs": 16, "loop": "worker"}
    teacher = train(tmp_path / "teacher", steps=1, ppo={"fragment_steps": 4}, **settings | SMALL_MEMORY)
    failure = {"marker": str(tmp_path / "failed"), "fails_at": 20, "fault": "segfault"}
    settings |= {"backend": "process", "env_kwargs": failure, "imitate": QUICK, "log_steps": 128}
    with pytest.warns(corral.CorralWarning):
        student = imitate(tmp_path / "student", teacher=teacher, steps=1280, **settings)
    assert (tmp_path / "failed").exists()
    assert rows(student)[-1]["action_error"] < 0.02


@pytest.mark.parametrize("source", ["teacher", "demonstrations"])
def test_a_resumed_population_goes_on_exactly(source, student, tmp_path):
    """The teacher has a memory, and is gone by then. Fragments end in the middle of episodes."""
    if source == "teacher":
        path = shutil.copytree(student, tmp_path / "teacher")
    else:
        path = write_dataset(tmp_path / "glimpse-v0", Glimpse(), best_for_glimpse, 5)
    settings = {"population": 2, "pbt": True, "pbt_steps": 24, "num_envs": 2, "steps": 96, "log_steps": 6}
    settings |= {
        "backend": "inline",
        "imitate": {"fragment_steps": 3, "epochs": 1},
        source: path,
        **SMALL_MEMORY,
    }
    corral.train(corral.Config(env=Glimpse, algo="imitate", out=tmp_path / "whole", **settings))
    with corral.Training(
        corral.Config(env=Glimpse, algo="imitate", out=tmp_path / "cut", **settings)
    ) as training:
        for run in training:
            if run.step == 42:
                training.stop()
    if source == "teacher":
        shutil.rmtree(path)
    corral.resume(tmp_path / "cut")
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")


def test_a_student_is_scored_without_its_teacher(student, tmp_path):
    moved = shutil.copytree(student, tmp_path / "student", ignore=shutil.ignore_patterns("teacher"))
    assert score(moved) == score(student)


def test_a_winners_schedule_has_the_teacher_that_its_run_had(teacher, imitate, tmp_path):
    from corral.cli import main

    gone = shutil.copytree(teacher, tmp_path / "teacher")
    run = imitate(tmp_path / "run", teacher=gone, population=2, pbt=True, num_envs=2, steps=128)
    shutil.rmtree(gone)
    winner, again = corral.export(run, tmp_path / "winner.toml"), tmp_path / "again"
    assert main(["train", "--config", str(winner), "--backend", "inline", "--out", str(again)]) == 0
    assert len({(one / "teacher/state.safetensors").read_bytes() for one in (run, again)}) == 1


def test_someone_elses_teacher_needs_trust_if_it_names_code(train, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_DATA_HOME", str(tmp_path / "keys"))
        teacher = train(tmp_path / "teacher", Recall, encoder="own_encoders:linear", steps=1, num_envs=1)
    config = corral.Config(
        env=Recall,
        algo="imitate",
        teacher=teacher,
        backend="inline",
        steps=1,
        out=tmp_path / "student",
    )
    with pytest.raises(corral.ConfigError, match=r"(?s)teacher.*own_encoders:linear.*--trust"):
        corral.train(config)
    corral.train(config, trust=True)


class Wider(Glimpse):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(2, 6, (3,), np.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"with_critic": False}}, "reads critic, does not fit this env, which gives policy"),
        ({"env": Wider}, r"action was a Box of shape \(1,\).*now a Box of shape \(3,\)"),
        ({"teacher": None}, "nothing to imitate"),
        ({"teacher": "nowhere"}, "Cannot open the teacher"),
        ({"demonstrations": "some-v0"}, "both are set"),
        ({"algo": "ppo"}, "PPO takes no teacher"),
    ],
)
def test_what_cannot_be_imitated_is_refused(settings, message, teacher, imitate, tmp_path):
    with pytest.raises(corral.CorralError, match=message):
        imitate(tmp_path / "run", **{"teacher": teacher} | settings)
    assert not (tmp_path / "run").exists()
