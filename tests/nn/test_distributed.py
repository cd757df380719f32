"""DTensors and parallelize_module, in two processes on gloo."""

import json

import pytest

from tests.support import finish, start_python
from tests.support.sharded_checks import CHECKS, RANKS


# One test, because starting the processes takes longer than all the checks.
@pytest.mark.exhaustive
def test_sharded_results_are_the_whole_ones(tmp_path):
    code = "import os, tests.support.sharded_checks as c; c.main(int(os.environ['RANK']), os.environ['STORE'])"
    environment = {"STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        start_python(code, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), **environment)
        for rank in range(RANKS)
    ]
    try:
        reports = [json.loads(finish(rank)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for report in reports:
        assert report.keys() == CHECKS.keys()
        if failures := [f"{name}\n{failure}" for name, failure in report.items() if failure]:
            pytest.fail("\n".join(failures), pytrace=False)
