"""`corral doctor` on this machine, and on machines made of stand-in drivers."""

import json
import sys

import psutil
import pytest
from doctoring import causes, doctor, paste
from fake_machines import uuid_of, write_manifest
from needs import need_module

import corral
from corral.devices.known_errors import recognise, table

DOCTOR = [sys.executable, "-m", "corral", "doctor"]


def python(source):
    return ["--", sys.executable, "-c", source]


def test_a_healthy_machine_passes_without_importing_torch(cli):
    result = cli("doctor", variables={"PYTHONPROFILEIMPORTTIME": "1"})
    for expected in (
        "torch 2",
        f"corral {corral.__version__}",
        "Engine",
        "cores usable",
        "open files",
        "No problems found.",
    ):
        assert expected in result.stdout
    assert " torch\n" not in result.stderr


def test_the_table_gives_each_card_its_four_numbers(cli, machine):
    machine("three", CUDA_VISIBLE_DEVICES="2,0")
    rows = [line.split() for line in cli("doctor").stdout.splitlines()]
    assert ["Device", "nvidia-smi", "CUDA", "EGL", "Vulkan", "PCI", "UUID"] in rows
    assert ["A", "0", "0", "1", "2", "0000:11:00", uuid_of("A")] in rows
    assert ["B", "1", "1", "2", "0", "0000:12:00", uuid_of("B")] in rows
    assert ["C", "2", "hidden", "0", "3", "0000:13:00", uuid_of("C")] in rows


@pytest.mark.parametrize(
    ("name", "variables", "severity", "expected"),
    [
        ("three", {"CUDA_VISIBLE_DEVICES": "0,7,1"}, "problem", "'7' is not a GPU here"),
        ("three", {"CUDA_VISIBLE_DEVICES": "1,1"}, "problem", "repeated"),
        ("three", {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_ID": "7"}, "problem", "another job's"),
        ("three", {"MUJOCO_GL": "eg1"}, "problem", "MUJOCO_GL=eg1"),
        ("three", {"MUJOCO_GL": "osmesa"}, "warning", "beside a GPU"),
        (
            "three",
            {"VK_ICD_FILENAMES": "/no such/file.json"},
            "problem",
            "VK_ICD_FILENAMES names /no such/file",
        ),
        ("login_node", {"EGL_DEVICE_ID": "1"}, "problem", "does not open"),
        ("two_manifests", {}, "warning", "lists a GPU twice"),
    ],
)
def test_a_finding_names_its_cause_and_is_gone_once_its_fix_is_pasted(
    cli, machine, name, variables, severity, expected
):
    machine(name, **variables)
    report = doctor(cli, status=int(severity == "problem"))
    (finding,) = [one for one in report["findings"] if expected in one["cause"]]
    assert finding["severity"] == severity
    assert all(line.startswith("export ") for line in finding["fix"])
    assert expected not in paste(finding["fix"], [*DOCTOR, "--json"])


def test_the_fix_for_an_egl_index_is_in_the_installed_mujocos_numbering(cli, machine):
    need_module("mujoco")
    machine("three", CUDA_VISIBLE_DEVICES=uuid_of("B"), MUJOCO_GL="egl", MUJOCO_EGL_DEVICE_ID="9")
    source = "import device_envs; print(device_envs.Reporter().opened_by('mujoco'))"
    assert paste(doctor(cli, status=1)["findings"][0]["fix"], [sys.executable, "-c", source]) == "B\n"


def test_a_gpu_without_graphics_is_only_a_warning(cli, machine):
    machine("compute_only_container")
    assert "NVIDIA_DRIVER_CAPABILITIES" in causes(doctor(cli), "warning")


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_fatal_driver_is_found_by_trying_each_manifest_alone(cli, machine, drivers, tmp_path, fault):
    machine("three")
    guilty = write_manifest(tmp_path / "vulkan/icd.d/it's bad.json", drivers / f"libvulkan_{fault}.so")
    report = doctor(cli, status=1)
    assert [one["path"] for one in report["manifests"] if one["status"] == fault] == [guilty]
    assert guilty in causes(report, "problem")
    assert json.loads(paste(report["findings"][0]["fix"], [*DOCTOR, "--json"]))["healthy"]


def test_a_manifest_whose_library_is_missing_is_shown(cli, machine, tmp_path):
    machine("three")
    write_manifest(tmp_path / "vulkan/icd.d/nvidia_icd.json", "libGLX_absent.so.0")
    printed = cli("doctor").stdout
    assert any(
        line.split()[-4:] == [f"{tmp_path}/vulkan/icd.d/nvidia_icd.json", "does", "not", "load"]
        for line in printed.splitlines()
    )
    assert "libGLX_absent.so.0" in printed


def test_the_exports_for_one_gpu_put_a_script_on_it(cli, machine):
    machine("three", MUJOCO_EGL_DEVICE_ID="0")
    printed = cli("doctor", "--gpus", 2).stdout
    assert "gym.create_sim(0, 2, " in printed
    lines = [line for line in printed.splitlines() if line.startswith("    export ")]
    source = "import device_envs; print(*{one['uuid'] for one in device_envs.Reporter().reached().values()})"
    assert paste(lines, [sys.executable, "-c", source]).strip() == uuid_of("A")


def test_a_gpu_that_is_not_there_fails_the_check(cli, machine):
    machine("three")
    assert "'3', which is not a GPU here" in causes(doctor(cli, "--gpus", 3, status=1), "problem")


def test_probes_run_under_the_given_python(cli, old_python):
    report = doctor(cli, "CartPole-v1", "--python", old_python)
    assert report["versions"]["simulators' python"].startswith("3.8")
    assert report["versions"]["gym"] == "0.23.1"
    assert report["trial"]["passed"] == ["import", "construction", "reset", "step"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--python", "/no/python"], "Cannot start /no/python"),
        (["--python", "/bin/true"], "/bin/true"),
        (["--render"], "need an ENV"),
        (["--", "no-such-program"], "is not a program"),
        (["CartPole-v1", "--", "true"], "not both"),
        (["--timeout-s", "0"], "timeout_s"),
    ],
)
def test_bad_usage_gets_its_cause_and_no_traceback(cli, arguments, message):
    error = cli("doctor", *arguments, status=2).stderr
    assert message in error
    assert "Traceback" not in error


def test_a_mistyped_env_is_not_followed_by_trials(cli):
    trial = doctor(cli, "CartPol-v1", status=1)["trial"]
    assert "Did you mean CartPole-v1?" in trial["failure"]
    assert (trial["phase"], trial["ruled_out"]) == ("import", [])


def test_an_env_that_a_driver_kills_gets_its_phase_library_and_fix(cli, machine, drivers, tmp_path):
    machine("three")
    guilty = write_manifest(tmp_path / "bad.json", drivers / "libvulkan_crash.so")
    trial = doctor(cli, "device_envs:StartsVulkan", status=1, VK_ICD_FILENAMES=guilty)["trial"]
    assert (trial["phase"], trial["library"]) == ("construction", str(drivers / "libvulkan_crash.so"))
    assert "SIGSEGV" in trial["failure"]
    assert paste(trial["fix"]["lines"], [*DOCTOR, "device_envs:StartsVulkan"], VK_ICD_FILENAMES=guilty)


def test_when_nothing_helps_it_lists_what_it_ruled_out_and_the_faulting_library(cli, machine):
    machine("three", CUDA_VISIBLE_DEVICES="0,2", DISPLAY="")
    source = "import ctypes; ctypes.CDLL('libz.so.1').crc32(0, 8, 100)"
    printed = cli("doctor", *python(f"def simulate(): {source}\nsimulate()"), status=1).stdout
    assert "dies of SIGSEGV" in printed
    assert "in simulate" in printed
    assert "libz.so" in next(line for line in printed.splitlines() if line.startswith("Faulting library"))
    ruled_out = printed.partition("Tried and ruled out:")[2]
    for label in ("cuda:0 (B) alone", "cuda:1 (A) alone", "no DISPLAY", "fake_0.json alone", "OSMesa"):
        assert label in ruled_out
    assert "(C)" not in ruled_out
    assert "Verified fix" not in printed


def test_a_faulty_gpu_is_found_by_trying_each_alone(cli, machine):
    machine("three")
    source = "from corral.host import probe; assert probe.cuda()['devices'][0]['name'] != 'B'"
    trial = doctor(cli, *python(source), status=1)["trial"]
    assert [one["label"] for one in trial["ruled_out"]] == ["cuda:0 (B) alone"]
    assert f"export CUDA_VISIBLE_DEVICES={uuid_of('C')}" in trial["fix"]["lines"]


def test_the_crash_of_a_scripts_own_worker_is_seen_and_a_stray_display_found(cli):
    child = "import ctypes, os; 'DISPLAY' in os.environ and ctypes.CDLL('libz.so.1').crc32(0, 8, 100)"
    source = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    trial = doctor(cli, *python(source), status=1, DISPLAY="")["trial"]
    assert trial["failure"] == "one of its processes dies of SIGSEGV"
    assert "libz.so" in trial["library"]
    assert trial["fix"]["lines"] == ["unset DISPLAY"]


def test_a_hang_is_told_from_a_script_that_is_at_work(cli):
    source = "import os, time\nwhile os.environ.get('MUJOCO_GL') != 'egl': time.sleep(99)\nwhile True: pass"
    trial = doctor(cli, "--timeout-s", 1, *python(source), status=1)["trial"]
    assert "hangs" in trial["failure"]
    assert 'File "<string>", line 2' in trial["output"]
    assert trial["fix"]["still_running"]
    assert not [one for one in psutil.process_iter(["cmdline"]) if source in (one.info["cmdline"] or ())]


def test_a_failure_that_does_not_come_back_earns_no_fix(cli, mesa):
    trial = doctor(cli, "--", "sh", "-c", "test -e ran || ! touch ran", status=1)["trial"]
    assert trial["intermittent"]
    assert trial["fix"] is None


def test_software_rendering_beside_an_idle_gpu_is_warned_of(cli, machine):
    need_module("mujoco")
    machine("wsl")
    assert "while cuda:0 (A) is idle" in causes(doctor(cli, "device_envs:pendulum"), "warning")


def test_terminal_escapes_in_a_scripts_output_stay_text(cli):
    printed = cli("doctor", "--", "sh", "-c", r"printf '\033[2Jboom'; exit 3", status=1).stdout
    assert "exits with status 3: boom" in printed
    assert "\x1b" not in printed


def test_an_incident_quotes_the_known_error():
    envs = corral.make_vec("device_envs:FailsInReset", max_restarts=0)
    with pytest.raises(corral.SimulatorError, match="Ordinals count from 0 inside CUDA_VISIBLE_DEVICES"):
        envs.reset()


def test_every_known_error_is_recognised():
    for known in table():
        line = f"RuntimeError: {known.string.replace(' .. ', ' 3 ')}!"
        assert known.cause in [one.cause for one in recognise(line)]
    assert recognise("ValueError: math domain error") == []
