"""The pure parts: joining the lists, and planning from the result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.devices.families import Needs, needs_of
from corral.devices.inventory import Device, Inventory, Probe
from corral.devices.plan import headless, plan
from corral.devices.variables import applied
from corral.host.probe import pci_of_node

SOFTWARE = None


def machine(nvml, visible, egl, vulkan, egl_identity="uuid", mujoco="4.2.0", **others):
    """Each order lists card numbers. A device's name is its card's number, which the join never reads."""

    def device(index, card, *identities):
        if card is SOFTWARE:
            return Device(index=index, name="software", kind="software")
        known = {
            "uuid": f"GPU-{card}x",
            "pci": f"0000:0{card}:00",
            "cuda": visible.index(card) if card in visible else None,
        }
        return Device(index=index, name=str(card), **{key: known[key] for key in identities})

    def probe(order, *identities):
        return Probe(devices=tuple(device(index, card, *identities) for index, card in enumerate(order)))

    probes = {
        "nvml": probe(nvml, "uuid", "pci"),
        "cuda": probe(visible, "uuid", "pci"),
        "egl": probe(egl, *{"cuda", egl_identity}),
        "vulkan": probe(vulkan, "uuid", "pci"),
        "packages": Probe(packages={"mujoco": mujoco}),
    }
    return Inventory(probes=probes, **others)


@given(st.data(), st.integers(1, 8), st.integers(1, 12), st.sampled_from(["uuid", "pci", "cuda"]))
def test_for_any_orders_and_mask_compute_and_graphics_share_one_allowed_card(data, count, workers, identity):
    cards = list(range(count))
    nvml, cuda = (data.draw(st.permutations(cards)) for _ in range(2))
    egl, vulkan = (data.draw(st.permutations([*cards, SOFTWARE])) for _ in range(2))
    mask = data.draw(st.lists(st.sampled_from(cards), min_size=1, unique=True))
    visible = [cuda[entry] for entry in mask]
    wanted = data.draw(st.lists(st.sampled_from(visible), min_size=1, unique=True))
    request = [data.draw(st.sampled_from([str(visible.index(card)), f"GPU-{card}"])) for card in wanted]
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, mask))}
    inventory = machine(nvml, visible, egl, vulkan, identity, mujoco="3.4.0")

    placements = plan(inventory, request, workers, Needs(renders=True), variables)

    assert len(placements) == workers
    for worker, placement in enumerate(placements):
        card, seen = wanted[worker % len(wanted)], applied(variables, placement.variables)
        assert seen["CUDA_VISIBLE_DEVICES"] == seen["CORRAL_GPU_UUID"] == f"GPU-{card}x"
        for name in ("CORRAL_EGL_INDEX", "MUJOCO_EGL_DEVICE_ID", "EGL_DEVICE_ID", "EGL_VISIBLE_DEVICES"):
            assert egl[int(seen[name])] == card
        assert vulkan[int(seen["CORRAL_VULKAN_INDEX"])] == card
        assert vulkan[placement.arguments["isaac_gym"]["graphics_device_id"]] == card


@pytest.mark.parametrize(("version", "expected"), [("3.17.0", "2"), ("4.0.0", "0"), ("", "2")])
def test_mujoco_gets_the_numbering_of_its_version_and_dm_control_always_the_raw_one(version, expected):
    (placement,) = plan(
        machine([0, 1], [0, 1], [0, SOFTWARE, 1], [1, 0], mujoco=version), ["1"], 1, Needs(), {}
    )
    assert placement.variables["MUJOCO_EGL_DEVICE_ID"] == expected
    assert placement.on_import["dm_control._render"] == {"MUJOCO_EGL_DEVICE_ID": "2"}


def test_families_that_count_in_ordinals_get_zero_and_isaac_gym_the_vulkan_index():
    (placement,) = plan(machine([0, 1], [0, 1], [0, 1], [0, SOFTWARE, 1]), ["cuda:1"], 1, Needs(), {})
    arguments = placement.arguments
    assert arguments["habitat"] == {"gpu_device_id": 0}
    assert arguments["maniskill"] == {"sim_backend": "physx_cuda:0", "render_backend": "sapien_cuda:0"}
    assert arguments["isaac_gym"] == {"sim_device": "cuda:0", "rl_device": "cuda:0", "graphics_device_id": 2}
    assert arguments["isaac_lab"]["device"] == arguments["mjlab"]["device"] == "cuda:0"


def test_a_card_without_vulkan_turns_graphics_off_and_clears_an_inherited_index():
    inherited = {"CORRAL_VULKAN_INDEX": "3"}
    (placement,) = plan(machine([0], [0], [0], [SOFTWARE]), ["0"], 1, Needs(family="maniskill"), inherited)
    assert placement.arguments["maniskill"]["render_backend"] == "none"
    assert placement.arguments["isaac_gym"]["graphics_device_id"] == -1
    assert "CORRAL_VULKAN_INDEX" not in applied(inherited, placement.variables)


@pytest.mark.parametrize("name", ["MUJOCO_GL", "PYOPENGL_PLATFORM"])
def test_a_backend_that_the_user_chose_stays_and_is_not_contradicted(name):
    (placement,) = plan(machine([0], [0], [0], [0]), ["0"], 1, Needs(renders=True), {name: "osmesa"})
    seen = applied({name: "osmesa"}, placement.variables)
    assert seen["MUJOCO_GL"] == seen["PYOPENGL_PLATFORM"] == "osmesa"
    assert f"{name}=osmesa is set" in placement.warnings[0]


def test_a_window_is_not_forced_offscreen():
    needs = needs_of("Hopper-v5 gymnasium.envs.mujoco.hopper_v5", {"render_mode": "human"})
    (placement,) = plan(machine([0], [0], [0], [0]), ["0"], 1, needs, {"DISPLAY": ":0"})
    assert "MUJOCO_GL" not in placement.variables


def test_idle_gpus_and_a_misread_slurm_mask_are_warned_of():
    inventory = machine([0, 1, 2], [2, 0], [0, 1, 2], [0, 1, 2], surroundings=frozenset({"slurm"}))
    (placement,) = plan(inventory, ["all"], 1, Needs(), {"CUDA_VISIBLE_DEVICES": "0,1"})
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in placement.warnings[0]
    assert "stay idle" in placement.warnings[1]


def test_a_headless_machine_gets_hardware_then_software_egl_then_osmesa():
    assert headless(machine([0], [0], [SOFTWARE, 0], []), {}).variables["EGL_DEVICE_ID"] == "1"
    assert headless(machine([], [], [SOFTWARE], []), {}).variables["MUJOCO_GL"] == "egl"
    assert headless(Inventory(probes={"osmesa": Probe()}), {}).variables["MUJOCO_GL"] == "osmesa"
    assert headless(Inventory(probes={}), {}).variables == {}


def test_a_drm_node_leads_to_its_pci_address(tmp_path):
    node = tmp_path / "sys/class/drm/renderD129"
    node.mkdir(parents=True)
    (node / "device").symlink_to("../../../devices/pci0000:64/0000:65:00.0")
    assert pci_of_node("/dev/dri/renderD129", tmp_path) == "0000:65:00"
    assert pci_of_node("/dev/dri/renderD130", tmp_path) is None
