from benchmarks import faults


def test_one_fault_of_each_kind_loses_nothing(team_services, disk, tmp_path):
    result = faults.run(tmp_path, disk, *team_services, count=9, seed=0, minutes=0.6, jobs=1)

    assert len(result["faults"]) == 9
    assert result["results"] and result["files"]
    assert result["violations"] == []
