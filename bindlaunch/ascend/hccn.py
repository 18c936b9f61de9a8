"""The addresses of the NPUs' own network ports, as /etc/hccn.conf and hccn_tool give them."""

from __future__ import annotations

import re

from bindlaunch.ascend.table import normal_ip
from bindlaunch.errors import InputError, excerpt


def parse_hccn_conf(text: str, path: str) -> dict[int, str]:
    addresses: dict[int, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        key, _, value = (part.strip() for part in line.partition("#")[0].partition("="))
        if found := re.fullmatch(r"address_([0-9]{1,3})", key.lower()):
            device, address = int(found[1]), normal_ip(value.strip("\"'"))
            if not address:
                raise InputError(
                    f"{path}, line {number}: {excerpt(value)} is not an IP address", remedy="set it with hccn_tool"
                )
            if addresses.setdefault(device, address) != address:
                raise InputError(f"{path}, line {number}: {key} has another value further up", remedy="keep one")
        elif key.lower().startswith("address_"):
            raise InputError(f"{path}, line {number}: {excerpt(line)} is not of the form address_0=192.0.2.1")
    return addresses


def parse_hccn_tool(text: str) -> str | None:
    found = re.search(r"ipaddr[ \t]*:[ \t]*(\S+)", text)
    return normal_ip(found[1]) if found else None
