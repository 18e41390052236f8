"""Asks Ray's autoscaler for nodes when a cluster has been scaled to zero, and waits for them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from corral.errors import PlacementError, warn
from corral.pool.cluster import connection

Bundle = Mapping[str, float]
"""Resources that must lie on one node, such as `{"CPU": 1, "GPU": 0.5}`."""

_POLL_S = 0.2
_NEXT_NODE_PATIENCE_S = 60.0
_RELEASE_PATIENCE_S = 5.0


def one_cpu(gpu_share: float = 0) -> Bundle:
    """A CPU, and that share of a GPU beside it."""
    return {"CPU": 1, "GPU": gpu_share} if gpu_share else {"CPU": 1}


def scale_from_zero(bundles: Sequence[Bundle], timeout_s: float) -> None:
    """Wait for nodes that hold `bundles`, if the cluster has none at all of a resource that they name.

    An autoscaler may stop short of the request, so this also returns when the cluster has stopped growing.
    """
    resources = sorted({name for bundle in bundles for name in bundle})
    lacking = _lacking(resources)
    if not lacking or connection.is_private():
        return
    warn(f"The Ray cluster has no {lacking}. Waiting up to {timeout_s:g} s for its autoscaler to add nodes.")
    ray = connection.connect()
    # Placement groups end with this process. Ray's `request_resources` would outlast it, and keep the nodes up.
    # Each bundle has a group of its own, since an autoscaler grants all of a group or none of it.
    requests = []
    try:
        for bundle in bundles:
            requests.append(ray.util.placement_group([dict(bundle)]))
        granted = _await_growth(requests, resources, timeout_s)
    finally:
        for request in requests:
            ray.util.remove_placement_group(request)
    if lacking := _lacking(resources):
        raise PlacementError(
            f"The Ray cluster still has no {lacking} after {timeout_s:g} s. Add a node, or see in `ray status` "
            "why the autoscaler adds none. If it is only slow, raise start_timeout_s."
        )
    _await_free_cpus(granted)


def _lacking(resources: Sequence[str]) -> str:
    return " or ".join(name for name in resources if not connection.total(name))


def _await_growth(requests: Sequence[Any], resources: Sequence[str], timeout_s: float) -> int:
    """Wait until all requests are granted, or no more nodes come. Returns how many were granted."""
    ray = connection.connect()
    last_moment = time.monotonic() + timeout_s
    deadline = last_moment
    granted = 0
    while granted < len(requests) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        states = ray.util.placement_group_table()
        before = granted
        granted = sum(states[request.id.hex()]["state"] == "CREATED" for request in requests)
        if granted > before and not _lacking(resources):
            deadline = min(time.monotonic() + _NEXT_NODE_PATIENCE_S, last_moment)
    return granted


def _await_free_cpus(count: int) -> None:
    """Wait until Ray reports the requests' CPUs as free again, so that the run's actors reserve them."""
    deadline = time.monotonic() + _RELEASE_PATIENCE_S
    while connection.free_cpus() < count and time.monotonic() < deadline:
        time.sleep(_POLL_S)
