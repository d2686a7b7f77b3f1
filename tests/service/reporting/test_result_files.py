import pytest

from pruning.runtimes import runtimes
from service.records import File
from service.reporting.result_files import PURPOSES, loaders, shipped_first


@pytest.mark.parametrize("runtime", runtimes().values(), ids=runtimes())
def test_each_runtimes_files_are_listed_first_explained_and_loaded(runtime):
    own = [runtime.shipped, *runtime.companions]
    listed = shipped_first([File(name=name, size=1, sha256="") for name in PURPOSES], runtime.shipped)
    assert [file.name for file in listed[: len(own)]] == own
    assert f'"{runtime.shipped}"' in next(iter(loaders(PURPOSES, runtime.shipped).values()))
