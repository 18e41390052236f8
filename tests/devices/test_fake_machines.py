"""The real probes, loaders and workers, on machines made of stand-in drivers."""

import json
import os
import subprocess
import sys

import pytest
from device_envs import Reporter
from fake_machines import MACHINES, Machine, uuid_of, write_manifest
from needs import need_module

import corral
from corral.devices.probes import Prober

pytestmark = pytest.mark.filterwarnings("error::corral.CorralWarning")


def inventory():
    return Prober(None, dict(os.environ)).inventory()


def names_reached(gpus, workers, **settings):
    """Per worker, the one GPU that all three APIs lead to."""
    envs = corral.make_vec(Reporter, workers, workers=workers, gpus=gpus, **settings)
    reports = envs.call("reached")
    envs.close()
    for report, placement in zip(reports, envs.placements, strict=True):
        name = report["cuda"]["name"]
        assert [report[api]["name"] for api in ("egl", "vulkan")] == [name, name]
        assert {device.get("uuid") or uuid_of(name) for device in report.values()} == {uuid_of(name)}
        assert placement["CORRAL_GPU_UUID"] == uuid_of(name)
    return "".join(report["cuda"]["name"] for report in reports)


@pytest.mark.parametrize(
    ("name", "gpus", "expected"),
    [
        ("container_with_half_the_gpus", [0, 3], "AD"),
        ("seven_shuffled", [0, 3], "AD"),
        ("software_between_gpus", "all", "ABC"),
        ("software_second_of_nine", [1], "B"),
        ("mixed_models", [0], "C"),
        ("slurm_cgroups", "all", "CD"),
        ("login_node", 0, "A"),
        ("hybrid_laptop", 0, "A"),
        ("two_manifests", 0, "A"),
    ],
)
def test_each_worker_reaches_one_card_through_every_api(machine, name, gpus, expected):
    machine(name)
    assert names_reached(gpus, len(expected)) == expected


@pytest.mark.parametrize("name", MACHINES)
def test_the_inventory_has_one_row_per_device_with_its_own_numbers(machine, name):
    machine(name)
    gpus = inventory().gpus
    for api in ("nvml", "cuda", "egl", "vulkan"):
        for index, entry in enumerate(getattr(MACHINES[name], api).split()):
            own, _, flags = entry.partition("/")
            (row,) = [gpu for gpu in gpus if index in [one.index for one in gpu.entries.get(api, ())]]
            assert (row.name, row.index(api)) == (
                "inaccessible GPU" if flags == "d" else own,
                None if flags in ("d", "x") else index,
            )
    named = [gpu.name for gpu in gpus if gpu.kind in ("gpu", "integrated") and gpu.uuid]
    assert len(named) == len(set(named))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,1", "AC"),
        ("0,2,-1,1", "BA"),
        ("0,9,1", "B"),
        ("0, 1", "BC"),
        ("1gpu2,2ampere", "CA"),
        (f"{uuid_of('C')},{uuid_of('A')[:8]}", "CA"),
        (f"0,{uuid_of('C')}", "B"),
        ("0,1,0", ""),
        ("", ""),
        ("NoDevFiles", ""),
    ],
)
def test_every_form_of_the_mask_is_read_as_the_driver_reads_it(machine, mask, expected):
    machine("three", CUDA_VISIBLE_DEVICES=mask)
    found = inventory()
    assert "".join(gpu.name for gpu in found.visible) == expected
    assert [(gpu.name, gpu.index("egl")) for gpu in found.gpus[:3]] == [("A", 1), ("B", 2), ("C", 0)]


def test_with_one_of_three_visible_its_variables_are_set_before_the_simulator_is_imported(machine):
    machine("three", CUDA_VISIBLE_DEVICES="2")
    envs = corral.make_vec("device_envs:Reporter", gpus=0)
    (seen,), (reached,) = envs.get_attr("variables"), envs.call("reached")
    envs.close()
    assert {device["uuid"] for device in reached.values()} == {uuid_of("A")}
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["EGL_DEVICE_ID"], seen["MUJOCO_GL"]) == (
        uuid_of("A"),
        "1",
        "egl",
    )


@pytest.mark.parametrize(
    ("name", "variables", "settings", "message"),
    [
        (
            "three",
            {"CUDA_VISIBLE_DEVICES": "2"},
            {"gpus": 1},
            "'1', which is not a GPU here.*inside CUDA_VIS",
        ),
        ("three", {"CUDA_VISIBLE_DEVICES": "2"}, {"gpus": uuid_of("B")}, "outside CUDA_VISIBLE_DEVICES"),
        ("three", {"CUDA_VISIBLE_DEVICES": "1,1"}, {"gpus": "all"}, "repeated"),
        ("three", {}, {"gpus": "GPU-1"}, "fits several"),
        ("three", {}, {"gpus": 0, "backend": "inline"}, "inline"),
        ("three", {"MUJOCO_EGL_DEVICE_ID": "7"}, {"gpus": 0}, "MUJOCO_EGL_DEVICE_ID=7 is not an EGL device"),
        ("amd_apu", {}, {"gpus": 0}, "CUDA sees no GPU"),
        ("compute_only_container", {}, {"gpus": 3}, "NVIDIA_DRIVER_CAPABILITIES"),
        ("wsl", {}, {"gpus": 0}, "WSL2"),
        ("mig", {}, {"gpus": 0}, "MIG instance has no graphics"),
    ],
)
def test_an_impossible_request_fails_before_any_simulator_starts(
    machine, tmp_path, name, variables, settings, message
):
    machine(name, **variables)
    with pytest.raises(corral.PlacementError, match=message):
        corral.make_vec(
            lambda **_: (tmp_path / "built").touch(), env_kwargs={"render_mode": "rgb_array"}, **settings
        )
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize(("name", "prefix"), [("wsl", "GPU-"), ("mig", "MIG-")])
def test_a_gpu_without_graphics_computes_and_says_so(machine, name, prefix):
    machine(name)
    with pytest.warns(corral.CorralWarning, match="will compute but not render"):
        envs = corral.make_vec(Reporter, gpus=0)
    (reached,), (seen,) = envs.call("reached"), envs.get_attr("variables")
    envs.close()
    assert list(reached) == ["cuda"]
    assert seen["CUDA_VISIBLE_DEVICES"] == reached["cuda"]["uuid"]
    assert reached["cuda"]["uuid"].startswith(prefix)
    assert int(seen["EGL_DEVICE_ID"]) == len(MACHINES[name].egl.split())  # Mesa's software, not another card.


def test_a_card_that_two_manifests_list_is_one_row(machine):
    machine("two_manifests")
    assert [[one.index for one in gpu.entries["vulkan"]] for gpu in inventory().visible] == [[0, 1]]


def test_devices_with_no_identity_are_not_guessed_at(machine):
    machine(Machine("A B", "A B", "A/- B/-", "A/- B/-"))
    with pytest.raises(corral.PlacementError, match="no identity"):
        corral.make_vec(Reporter, gpus=0, env_kwargs={"render_mode": "rgb_array"})


def test_a_device_with_only_a_pci_address_is_joined_by_it(machine):
    machine(Machine("A B", "A B", "B A", "B/p A/p"))
    assert names_reached(0, 1) == "A"


@pytest.mark.parametrize(("api", "fault"), [("egl", "crash"), ("vulkan", "crash"), ("vulkan", "hang")])
def test_a_driver_that_crashes_or_hangs_is_named_and_left_out(machine, drivers, tmp_path, api, fault):
    machine("three", **({"CORRAL_PROBE_TIMEOUT_S": "3"} if fault == "hang" else {}))
    folder, library = ("egl", "EGL") if api == "egl" else ("vulkan/icd.d", "vulkan")
    write_manifest(tmp_path / folder / "00_bad.json", drivers / f"lib{library}_{fault}.so")
    with pytest.warns(corral.CorralWarning, match=r"(SIGSEGV|no answer).*00_bad\.json"):
        assert names_reached(0, 1) == "B"


@pytest.mark.parametrize("simulator", ["mujoco", "dm_control"])
def test_real_simulators_open_the_planned_egl_device(machine, simulator):
    need_module(simulator)
    machine("three")
    envs = corral.make_vec(Reporter, 3, workers=3, gpus="all")
    assert envs.call("opened_by", simulator) == ("B", "C", "A")
    envs.close()


@pytest.mark.parametrize("simulator", ["mujoco", "dm_control"])
@pytest.mark.parametrize(("mask", "expected"), [("2", "A"), ("1,0", "C")])
def test_with_no_request_headless_rendering_stays_inside_the_mask(machine, simulator, mask, expected):
    need_module(simulator)
    machine("three", CUDA_VISIBLE_DEVICES=mask)
    envs = corral.make_vec(Reporter)
    assert envs.call("opened_by", simulator) == (expected,)
    envs.close()


def test_robosuite_finds_no_index_while_it_is_imported_and_the_raw_one_afterwards(
    machine, tmp_path, monkeypatch
):
    machine("three")
    for module in ("utils/binding_utils", "renderers/context/egl_context"):
        file = tmp_path / f"robosuite/{module}.py"
        file.parent.mkdir(parents=True)
        file.write_text("import os\nSEEN = os.environ.get('MUJOCO_EGL_DEVICE_ID')\n")
    (tmp_path / "robosuite/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    envs = corral.make_vec(Reporter, gpus=0)
    modules = ("utils.binding_utils", "renderers.context.egl_context")
    seen = [envs.call("evaluate", f"__import__('robosuite.{one}', fromlist='*').SEEN") for one in modules]
    envs.close()
    assert seen == [(None,), ("2",)]


def test_what_the_user_set_wins_with_a_warning(machine):
    machine("three", EGL_DEVICE_ID="1")
    with pytest.warns(corral.CorralWarning, match="EGL_DEVICE_ID=1 is set.*calls for 2"):
        envs = corral.make_vec(Reporter, gpus=0)
    assert envs.get_attr("variables")[0]["EGL_DEVICE_ID"] == "1"
    envs.close()


def test_the_recipe_carries_each_familys_arguments(machine):
    machine("three")
    envs = corral.make_vec(Reporter, 2, workers=2, gpus=[2, 1])
    recipe = "next(o for o in __import__('gc').get_objects() if type(o).__name__ == 'Host')._recipes[0]"
    arguments = envs.call("evaluate", f"{recipe}['placement']['arguments']")
    envs.close()
    assert [one["isaac_gym"]["graphics_device_id"] for one in arguments] == [2, 3]


def test_training_places_its_workers_and_records_that(machine, cli, tmp_path):
    machine("three")
    cli(
        "train", "CartPole-v1", "--steps", 1, "--num-envs", 2, "--workers", 2, "--gpus", "2,0", "--out", "run"
    )
    start = json.loads((tmp_path / "run/events.jsonl").read_text().splitlines()[0])
    assert [worker["CORRAL_GPU_UUID"] for worker in start["workers"]] == [uuid_of("A"), uuid_of("B")]


def test_another_python_is_probed_and_placed(machine, old_python):
    machine("three")
    envs = corral.make_vec("CartPole-v1", gpus=1, python=old_python)
    envs.close()
    # That Python has no MuJoCo 4, so the index is EGL's own.
    assert envs.placements[0]["MUJOCO_EGL_DEVICE_ID"] == envs.placements[0]["CORRAL_EGL_INDEX"] == "0"
    assert envs.placements[0]["CORRAL_GPU_UUID"] == uuid_of("C")


@pytest.mark.parametrize("env", ["'InvertedPendulum-v5'", "lambda: gymnasium.make('InvertedPendulum-v5')"])
def test_a_run_that_needs_no_gpu_loads_no_driver(machine, tmp_path, env):
    need_module("mujoco")
    machine("three")
    # With these, any stand-in that is loaded crashes, and any probe is an error.
    source = f"import corral, gymnasium; envs = corral.make_vec({env}); envs.reset(); print(envs.placements)"
    variables = {**os.environ, "FAKE_TOPOLOGY": str(tmp_path / "absent"), "CORRAL_PROBE_TIMEOUT_S": "invalid"}
    printed = subprocess.check_output([sys.executable, "-c", source], env=variables, text=True, timeout=60)
    assert "MUJOCO_GL" not in printed
