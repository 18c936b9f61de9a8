import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.ascend.files import read_table
from bindlaunch.ascend.hccn import parse_hccn_conf
from bindlaunch.ascend.locate import named_server, this_server
from bindlaunch.ascend.reader import TableNotReadyError, parse_table
from bindlaunch.ascend.rules import chip_warnings
from bindlaunch.ascend.writer import merged, new_table, table_text
from bindlaunch.errors import InputError
from bindlaunch.userfile import decode
from tests.support import needs
from tests.support.tables import table


def parsed(document):
    return parse_table(json.dumps(document), "t.json")


def layout(found):
    return {server.id: [(entry.rank, entry.device_id) for entry in server.entries] for server in found.servers}


def two():
    return table(("a", (0, 1)), ("b", (4, 5)))


def in_pods(*pods):
    document = table(*((name, (0,)) for name in "abc"), version="1.2")
    for server in document["server_list"]:
        server["device"][0]["super_device_id"] = "37748736"
    pod_list = [
        {"super_pod_id": str(n), "server_list": [{"server_id": name} for name in pod]} for n, pod in enumerate(pods)
    ]
    return {**document, "super_pod_list": pod_list}


def changed(document, path, value):
    *parents, last = (int(step) if step.isdigit() else step for step in path.split("/"))
    place = document
    for step in parents:
        place = place[step]
    place[last] = value
    return document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_as_editors_save_it(encoding):
    data = json.dumps(two(), indent=1).replace("\n", "\r\n").encode(encoding)
    assert layout(parse_table(decode(data, "t.json"), "t.json")) == {"a": [(0, 0), (1, 1)], "b": [(2, 4), (3, 5)]}


def test_version_0_1_is_counted_through_the_server_ids_as_text():
    instances = [
        {
            "pod_name": f"pod{host}",
            "server_id": f"10.0.0.{host}",
            "devices": [{"device_id": n, "device_ip": f"10.1.{host}.{n}"} for n in "32"],
        }
        for host in (9, 10)
    ]
    found = parsed({"status": "completed", "group_list": [{"instance_list": instances}]})
    assert (found.version, layout(found)) == ("0.1", {"10.0.0.10": [(0, 2), (1, 3)], "10.0.0.9": [(2, 2), (3, 3)]})
    assert named_server(found, "pod9").id == "10.0.0.9"
    assert layout(parse_table(table_text(merged([found])), "m.json")) == layout(found)


def test_version_2_0_has_integers_and_no_servers():
    ranks = [
        {"rank_id": n, "local_id": n % 2, "device_id": n % 2, "level_list": [{"net_instance_id": f"h{n // 2}"}]}
        for n in range(4)
    ]
    document = {"status": "completed", "version": "2.0", "rank_count": 4, "rank_list": ranks}
    found = parsed(document)
    assert (layout(found), found.warnings) == ({"h0": [(0, 0), (1, 1)], "h1": [(2, 0), (3, 1)]}, ())
    assert json.loads(table_text(merged([found]))) == document


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (changed(two(), "server_list/1/device/0/rank_id", "1"), "server b, rank_id: 1 is used by server a too"),
        (changed(two(), "server_list/1/device/1/rank_id", "9"), "server b, rank_id: 9 is used while 3 is not"),
        (changed(two(), "server_list/1/device/1/device_id", "4"), "server b, device_id: 4 is used twice"),
        (changed(two(), "server_list/1/device/1/device_id", "-1"), r"server b, device\[1\], device_id"),
        (changed(two(), "server_list/1/device/1/device_ip", "10.0.0.256"), r"server b, device\[1\], device_ip"),
        (
            changed(two(), "server_list/1/device/1/device_ip", "10.0.0.1"),
            "server b, device_ip: 10.0.0.1 is used by server a",
        ),
        (changed(two(), "server_list/1/host_ip", "node-b"), "server b, host_ip"),
        (changed(two(), "server_list/1/server_id", "a"), "server_id: a is used twice"),
        (changed(two(), "server_list/0/device", []), "server a, device"),
        (changed(two(), "server_count", "3"), "server_count: it says 3, but there are 2"),
        (changed(two(), "version", "3.0"), "version"),
        (in_pods("ab"), "server c is in no super pod"),
        (in_pods("ab", "cd"), "d is not in server_list"),
        (in_pods("ab", "bc"), "server b is in super pod 0 and in 1"),
        (changed(in_pods("abc"), "server_list/2/device/0/super_device_id", ""), "server c.*super_device_id"),
        ([], "not a JSON object"),
    ],
)
def test_errors_name_file_server_and_field(document, message):
    with pytest.raises(InputError, match=f"^t.json: .*{message}"):
        parsed(document)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (changed(two(), "server_list/0/device/0/rank_id", 0), "JSON numbers"),
        (
            changed(changed(two(), "server_list/0/device/1/rank_id", "2"), "server_list/1/device/0/rank_id", "1"),
            "interleave",
        ),
        (changed(two(), "server_list/0/device/0/device_ip", ""), "between servers"),
        (changed(two(), "server_list/0/server_id", "a" * 65), "64 characters"),
        (in_pods("ac", "b"), "not adjacent"),
    ],
)
def test_what_only_hccl_rejects_is_a_warning(document, message):
    (warning,) = map(str, parsed(document).warnings)
    assert message in warning


def test_rules_that_depend_on_the_chip():
    odd = parsed(table(("a", (0, 1, 2, 4))))
    assert "cannot connect" in chip_warnings(odd, "Ascend 910A")[0].text and not chip_warnings(odd, "910B3")
    assert "t.json: version 1.0 does not fit the Ascend950PR" in chip_warnings(odd, "Ascend950PR")[0].text


def test_this_server_is_found_by_address_name_or_device_address():
    found = parsed(
        changed(table(("10.9.9.1", (0,)), ("Node-B", (0,)), ("c", (0,))), "server_list/2/host_ip", "fd00:0::3")
    )

    def ours(names=(), addresses=(), devices=()):
        return this_server(found, names, lambda: addresses, lambda: devices).id

    assert [ours(addresses=["10.9.9.1"]), ours(["node-b.site"]), ours(addresses=["fd00::3"])] == [
        "10.9.9.1",
        "Node-B",
        "c",
    ]
    assert ours(devices=["10.0.1.1"]) == "Node-B"
    with pytest.raises(InputError, match="--server-id"):
        ours(["other"])


def test_hccn_conf():
    assert parse_hccn_conf("# NPUs\naddress_0=10.1.0.1\nnetmask_0=255.0.0.0\n address_15 = 10.1.0.16 \n", "c") == {
        0: "10.1.0.1",
        15: "10.1.0.16",
    }
    with pytest.raises(InputError, match="c, line 2"):
        parse_hccn_conf("\naddress_0=10.1.0", "c")


@given(st.lists(st.sets(st.integers(0, 15), min_size=1), min_size=1, max_size=6))
def test_new_merge_and_check_agree(servers):
    made = [
        new_table(f"s{n}", f"10.9.9.{n}", {device: f"10.0.{n}.{device}" for device in ids})
        for n, ids in enumerate(servers)
    ]
    reread = [parse_table(table_text(each), "t.json") for each in made]
    assert [each.servers for each in reread] == [each.servers for each in made]
    text = table_text(merged(reread))
    whole = parse_table(text, "t.json")
    ranks = iter(range(100))
    assert layout(whole) == {
        f"s{n}": [(next(ranks), device) for device in sorted(ids)] for n, ids in enumerate(servers)
    }
    assert json.loads(text, parse_int=pytest.fail) and table_text(merged([whole])) == text
    with pytest.raises(InputError, match="its own server_id"):
        merged([whole, reread[0]])


def test_merge_keeps_super_pods_together_and_keys_that_it_does_not_know():
    source = parsed(changed(in_pods("ac", "b"), "server_list/0/device/0/backup_device_port", 16667))
    result = parse_table(table_text(merged([source])), "t.json")
    assert ([server.id for server in result.servers], result.warnings) == (["a", "c", "b"], ())
    assert result.servers[0].entries[0].extras == {"super_device_id": "37748736", "backup_device_port": "16667"}


@needs.outside_files
def test_published_tables():
    found = {}
    for path in (needs.OUTSIDE / "samples/ascend").glob("*.json"):
        try:
            found[path.name] = read_table(str(path))
        except TableNotReadyError:
            assert "initializing" in path.name
    assert sorted((each.version, each.size) for each in found.values()) == [
        ("0.1", 4),
        ("1.0", 8),
        ("1.0", 16),
        ("1.2", 2),
        ("2.0", 1),
    ]
    assert not any(each.warnings for each in found.values())
