"""Rank tables of our own making."""

import json
from pathlib import Path


def table(*servers, **extra):
    """Each server is its id and its device ids."""
    ranks = iter(range(10**6))
    server_list = [
        {
            "server_id": name,
            "device": [
                {
                    "device_id": str(device),
                    "device_ip": f"10.{place >> 8}.{place & 255}.{device + 1}",
                    "rank_id": str(next(ranks)),
                }
                for device in devices
            ],
        }
        for place, (name, devices) in enumerate(servers)
    ]
    return {
        "version": "1.0",
        "status": "completed",
        "server_count": str(len(servers)),
        "server_list": server_list,
        **extra,
    }


def saved(document, name="hccl.json"):
    Path(name).write_text(json.dumps(document, indent=2))
    return name
