"""Folding and the suspect, on records alone."""

import json

import pytest

from bindlaunch.control.folding import fold, folded_report
from bindlaunch.control.suspect import suspect
from bindlaunch.job.stacks import ProcessView, from_json, to_json
from tests.support.stacks import PLACES, job


@pytest.mark.parametrize(
    ("histories", "rank", "kind"),
    [
        ("wwwww wwwww xxxxx wwwww", 2, "stuck"),
        ("kkkkk lllll", 1, "loader"),
        ("wwwww bbbbb wwwww", 1, "mismatch"),
        ("iiiii iiiii iiiii xxxxx", 3, "stuck"),
        ("wwwwx xyxyw wwwww", 1, "straggler"),
        ("wwwww wwwww xx-xx", 2, "stuck"),
        ("wwwww xxxxx wwwww xxxxx", 1, "stuck"),
        ("wwwww Wwwww wwwww", 1, "stopped"),
        ("wwwww wwwww 0", 2, "early-exit"),
        ("iiiii* lllll", 1, "loader"),
        ("iiiii* 0", 1, "early-exit"),
        ("iiiii* yyyyy* yyyyy* lllll yyyyy* yyyyy* yyyyy* yyyyy*", 3, "loader"),
        ("iiiii* kkkkk* xxxxx kkkkk*", 2, "stuck"),
        ("mmmmm* ttttt* xxxxx* ttttt*", 2, "stuck"),
        ("mmmmm* bbbbb* ttttt* ttttt* ttttt*", 1, "mismatch"),
        ("mmmmx* xyxyt*", 1, "straggler"),
    ],
)
def test_the_rank_that_is_not_where_the_others_wait_is_the_suspect(histories, rank, kind):
    cause = suspect(job(*histories.split()))
    assert (cause.rank, cause.host, cause.kind, cause.certain) == (rank, f"node{rank // 2}", kind, kind == "stopped")


@pytest.mark.parametrize(
    "histories",
    [
        "xxxxx",
        "wwwww wwwww wwwww",
        "xwwyw wxwww wwxwx",
        "xxxxx yyyyy",
        "wwwww bbbbb",
        "wwwww lllll lllll",
        "Wwwww Wwwww",
        "xxxxx 0",
        "xxxxx* 0 0 0",
        "mmmmm* ttttt* ttttt* ttttt*",
        "kkkkk* ttttt* ttttt*",
    ],
)
def test_nobody_is_blamed_without_grounds(histories):
    assert suspect(job(*histories.split())) is None


def test_equal_stacks_of_several_nodes_are_shown_once_and_the_odd_ones_first():
    views = job("wwwww", "wwwww", "wwwww", "lllll", "wwwww")
    worker = ProcessView(7, "pt_data_worker", "sleeping", True, [PLACES["x"]])
    views = [view._replace(processes=[*view.processes, worker, worker]) if view.rank else view for view in views]
    views = [from_json({**json.loads(json.dumps(to_json(view))), "added_later": 1}) for view in views]
    assert [group.ranks for group in fold(views)] == [[3], [0, 1, 2, 4]]
    report = folded_report(views, suspect(views)).splitlines()
    assert report[0] == (
        "suspect: rank 3 on node1 waits for its data loader in step (train.py:5), "
        "with 4 others waiting in all_reduce from step (train.py:9) (5 of 5 samples)"
    )
    assert report[-6:] == [
        "ranks 0-2,4 on node0, node1, node2:",
        *(f"  {frame}" for frame in PLACES["w"]),
        "  process pt_data_worker of ranks 1-2,4, 6 times:",
        "    augment (train.py:40)",
    ]
