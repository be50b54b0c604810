"""Keep the media URLs in requests away from the worker's own network."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import Any


class ForbiddenAddressError(Exception):
    pass


def is_allowed(address: str, networks: Sequence[str]) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # An IPv6 address may embed an IPv4 one.
        translated = ip in ipaddress.ip_network("64:ff9b::/96") or 1 < int(ip) < 2**32
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if translated else None
        ip = ip.ipv4_mapped or ip.sixtofour or inner or ip
    if any(ip in ipaddress.ip_network(network) for network in networks):
        return True
    return ip.is_global and not ip.is_multicast


def guarded_session(networks: Sequence[str]) -> Any:
    """Return an aiohttp session that refuses to connect to private addresses outside `networks`.

    The check comes after name resolution and runs for every redirect, so neither a host name nor a
    redirect can evade it. The session uses no proxy, because a proxy would hide the address.
    """
    import aiohttp

    def open_socket(address_info: Any) -> socket.socket:
        family, kind, protocol, _, (address, *_) = address_info
        if not is_allowed(address, networks):
            raise ForbiddenAddressError(
                "The media URL leads to a private address, which ALLOWED_MEDIA_NETWORKS does not "
                "allow."
            )
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(socket_factory=open_socket, happy_eyeballs_delay=None)
    return aiohttp.ClientSession(connector=connector)
