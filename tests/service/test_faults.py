import sys

import pytest

from benchmarks import faults


@pytest.mark.skipif(sys.platform != "linux", reason="sets limits on live processes")
def test_one_fault_of_each_kind_loses_nothing(team_services, tmp_path):
    result = faults.run(tmp_path, *team_services, count=7, seed=0)
    assert len(result["faults"]) == 7
    assert result["results"] and result["files"]
    assert result["violations"] == []
