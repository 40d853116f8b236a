"""Keeps the crawler off the networks that it runs in, since any page can link or redirect to them."""

from __future__ import annotations

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from aiohttp import ThreadedResolver
from aiohttp.abc import ResolveResult

from orchestrator.sources.records import Drop

PRIVATE_ADDRESS = "private_address"

_NAT64 = ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        if inner := IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_literal(host: str) -> None:
    """A host that is spelt as an address never reaches the resolver."""
    if ":" in host or host.replace(".", "").isdigit():
        _check(host, host)


class PublicResolver(ThreadedResolver):
    """Checks the very addresses that will be connected to, so a name cannot change its answer in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        for result in results:
            _check(host, result["host"])
        return results


def _check(host: str, address: str) -> None:
    if not is_public(address):
        named = address if host == address else f"{host} is {address}, which"
        raise Drop(PRIVATE_ADDRESS, f"{named} is not a public address; set `allow_private` to crawl it")
