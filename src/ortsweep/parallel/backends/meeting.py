"""How ranks find each other: the store that they share, and the address at which each can be reached."""

import ipaddress
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from ortsweep.files import write_text
from ortsweep.machine import locking
from ortsweep.parallel.backends.seat import Seat

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05


def open_store(seat: Seat) -> dist.Store:
    """Returns a file where that can be locked, so that meeting takes no port. Otherwise rank 0 serves the store.

    Across machines a lock cannot be trusted even if it is granted, since it may hold on each alone.
    """
    timeout = timedelta(seconds=seat.timeout)
    with locking(seat.folder / f"lock{seat.rank}") as can_lock:
        if seat.one_machine and can_lock:
            store = dist.FileStore(str(seat.folder / "store"), -1)
            store.set_timeout(timeout)
            return store
    announcement = seat.folder / "store_address"
    if seat.rank:
        address, port = _awaited(announcement, seat.timeout).split()
        return dist.TCPStore(address, int(port), timeout=timeout)
    address = own_address(seat)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    write_text(announcement, f"{address} {(number := listener.getsockname()[1])}")
    return dist.TCPStore(
        address, number, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _awaited(path: Path, timeout: float) -> str:
    deadline = time.monotonic() + timeout
    while path not in path.parent.iterdir():  # NFS would remember for a while that the file itself was missing
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank 0 did not write {path} within {timeout:g} s. All nodes must see that folder.")
        time.sleep(_POLL_SECONDS)
    return path.read_text()


def own_address(seat: Seat) -> str:
    """Returns an address of this machine that the other ranks can reach.

    That of its name will not do if it is a loopback address, such as Debian's 127.0.1.1.
    """
    if seat.one_machine:
        return _LOOPBACK
    is_up = psutil.net_if_stats()
    of_interfaces = {
        name: [each.address for each in sorted(addresses) if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, addresses in psutil.net_if_addrs().items()
        if name in is_up and is_up[name].isup
    }
    if chosen := of_interfaces.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return chosen[0]
    own, named = [address for each in of_interfaces.values() for address in each], []
    with suppress(OSError):
        named = [str(each[4][0]) for each in socket.getaddrinfo(socket.gethostname(), None)]
    candidates = [*(each for each in named if each in own), *of_interfaces.get(_default_interface(), ()), *own]
    return next(filter(_is_reachable, candidates), _LOOPBACK)


def _is_reachable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not (parsed.is_loopback or parsed.is_link_local)


def _default_interface() -> str:
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        return next((name for name, destination, *_ in routes if destination == "00000000"), "")
    return ""
