"""The network interface on which gloo listens, in a job on several nodes.

By default, gloo takes the address that the node's own name resolves to. On many systems that is a loopback address,
which no other node can reach.
"""

import ipaddress
import os
import socket

import psutil

from rankwise.core.console import log
from rankwise.slurm import env
from rankwise.slurm.parse import expand_node_list

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
ANY_PORT = 9


def gloo_settings(first_node: str) -> dict[str, str]:
    """Return the variable that names the interface which routes to the first node, unless the user has set it."""
    if GLOO_INTERFACE in os.environ:
        return {}
    # The first node may itself know its name only as loopback. It then takes the route to another of the job's nodes.
    nodes = expand_node_list(env.text("STEP_NODELIST"))
    for host in (first_node, *nodes[:2]):
        interface = _interface_towards(host)
        if interface:
            return {GLOO_INTERFACE: interface}
    return {}


def is_loopback(host: str) -> bool:
    """Tell whether a host, given as an address or a name, is plainly this machine's loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # it is a name
        return host == "localhost"


def _interface_towards(host: str) -> str | None:
    """Ask the kernel for its route, which sends nothing. Return None for loopback, or if there is no route."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, ANY_PORT))
            own_address = probe.getsockname()[0]
    except OSError as error:
        log.debug("There is no route to %s: %s", host, error)
        return None
    if ipaddress.ip_address(own_address).is_loopback:
        return None
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            return interface
    return None
