from benchmarks import faults
from tests.service import brief_engine


def test_one_fault_of_each_kind_loses_nothing(team_services, disk, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNERY_ENGINE", brief_engine.__name__)
    result = faults.run(tmp_path, disk, *team_services, count=9, seed=0, minutes=0.3, jobs=1)

    assert len(result["faults"]) == 9
    assert result["results"] and result["files"]
    assert result["violations"] == []
