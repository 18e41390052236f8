"""The real clients of W&B and MLflow, offline and on local files."""

import json
import select
import socket
import struct
import sys
import threading

import pytest
from needs import need_module
from result_envs import Informative

import corral
from corral.training.trackers import clients, sending

QUICK = {"backend": "inline", "threads": 1, "num_envs": 2, "ppo": {"fragment_steps": 8}, "log_steps": 16}
pytestmark = pytest.mark.filterwarnings("ignore:The learning rate now falls")


def log_level(training, run):
    training.log(**{"level (a/b)": [run.step, -run.step]})


@pytest.fixture
def store(tmp_path, monkeypatch):
    need_module("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return tmp_path / "store"


def test_mlflow_gets_settings_and_each_members_metrics_in_one_run_across_a_resume(store, tmp_path):
    import mlflow

    members = {"population": 2, "member_env_kwargs": {"pay": [1, 2]}, "callbacks": [log_level]}
    corral.train(
        corral.Config(env=Informative, steps=32, log_to="mlflow", out=tmp_path / "run", **members, **QUICK)
    )
    corral.resume(tmp_path / "run", steps=48)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("corral").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["ppo.fragment_steps"], run.data.tags["resumed.steps"]) == ("8", "48")
    history = client.get_metric_history(run.info.run_id, "return_mean/member_1")
    assert [(point.step, point.value) for point in history] == [(16, 8), (32, 8), (48, 8)]
    assert (run.data.metrics["return_mean/mean"], run.data.metrics["level _a/b_/member_1"]) == (6, -48)


def test_mlflows_variable_names_the_run_for_a_programs_first_folder(store, tmp_path, monkeypatch):
    import mlflow

    client = mlflow.MlflowClient()
    given = client.create_run(client.create_experiment("queue"), run_name="job 7").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    for name, steps in (("first", 16), ("second", 32)):
        corral.train(
            corral.Config(env=Informative, steps=steps, log_to="mlflow", out=tmp_path / name, **QUICK)
        )
    assert [point.step for point in client.get_metric_history(given, "return_mean")] == [16]
    assert client.get_run(given).info.run_name == "job 7"


def wandb_records(file):
    """Its log is in blocks, whose pieces each have a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    block, header = 32768, struct.Struct("<IHB")
    data, position, pending = file.read_bytes(), header.size, b""
    while position + header.size <= len(data):
        _, length, kind = header.unpack_from(data, position)
        position += header.size + length
        pending += data[position - length : position]
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pending)
            pending = b""
        if (room := -position % block) < header.size:
            position += room


def test_wandb_gets_the_same_under_one_id_and_contacts_nothing_offline(cli, tmp_path):
    need_module("wandb")
    with socket.create_server(("127.0.0.1", 0)) as trap:
        address = f"http://127.0.0.1:{trap.getsockname()[1]}"
        variables = dict.fromkeys(("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), address)
        variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
        sizes = (
            "--backend inline --num-envs 2 --ppo.fragment-steps 8 --log-steps 16 --steps 16 --population 2"
        )
        cli(
            "train",
            "result_envs:Informative",
            *sizes.split(),
            "--log-to",
            "wandb",
            "--out",
            "run",
            variables=variables | {"WANDB_RUN_ID": "job7"},
        )
        cli("resume", "run", "--steps", 32, variables=variables)
        assert not select.select([trap], [], [], 0)[0]
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.stem for file in files] == ["run-job7"] * 2
    records = [record for file in files for record in wandb_records(file)]

    def table(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    rows = [table(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["return_mean/member_1"]) for row in rows] == [(16, 4), (32, 4)]
    assert any(table(record.config.update).get("ppo.fragment_steps") == 8 for record in records)


def test_a_store_that_cannot_be_opened_does_not_stop_training(store, tmp_path):
    store.write_text("no folder")
    with pytest.warns(corral.CorralWarning, match="mlflow could not be started"):
        run = corral.train(
            corral.Config(env=Informative, steps=32, log_to="mlflow", out=tmp_path / "run", **QUICK)
        )
    assert run.step == 32


@pytest.mark.parametrize(("fault", "warning"), [("raises", "lacks some rows"), ("hangs", "has not answered")])
def test_a_tracker_that_fails_midway_does_not_stop_training(fault, warning, store, tmp_path, monkeypatch):
    released = threading.Event()

    def send(*_):
        if fault == "hangs":
            released.wait()
        raise ConnectionError("the server is gone")

    monkeypatch.setattr(clients.MlflowClient, "send", send)
    config = corral.Config(env=Informative, steps=48, log_to="mlflow", out=tmp_path / "run", **QUICK)
    with pytest.warns(corral.CorralWarning, match=warning) as caught, corral.Training(config) as training:
        monkeypatch.setattr(sending, "_PATIENCE_S", 0.1 if fault == "hangs" else 60)
        assert [run.step for run in training] == [16, 32, 48]
    released.set()
    assert sum("mlflow" in str(one.message) for one in caught) == 1


def test_a_tracker_that_hangs_at_its_start_is_named_before_training(store, tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(clients.MlflowClient, "_find", lambda *_: released.wait() and None)
    monkeypatch.setattr(sending, "_PATIENCE_S", 0.1)
    config = corral.Config(env=Informative, steps=16, log_to="mlflow", out=tmp_path / "run", **QUICK)
    with (
        pytest.warns(corral.CorralWarning, match="mlflow is slow to start"),
        corral.Training(config) as training,
    ):
        assert [run.step for run in training] == [16]
        monkeypatch.setattr(sending, "_PATIENCE_S", 60)
        released.set()
    assert any(store.rglob("return_mean"))


def test_a_missing_client_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(corral.ConfigError, match="pip install wandb"):
        corral.train(corral.Config(env=Informative, log_to="wandb", out=tmp_path / "run", **QUICK))
