"""`overwrite` replaces an earlier result, and nothing of the user's."""

import json
import os
import zipfile

import pytest

import prunery
from prunery import _manifest
from prunery._destination import Destination, expected_files
from prunery._manifest import MANIFEST, RUNTIME_FILES, checksum
from pruning.runtimes import runtimes
from tests.service.fake_engine import Script

FIRST = {"model.pt2": "1", "model.onnx": "1", "pretrained/config.json": "1", "pretrained/1_Pooling/config.json": "1"}
SECOND = {"model.pt2": "2", "tokenizer.json": "2", "pretrained/config.json": "2"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def client(fake_server):
    with prunery.Client(fake_server) as connected:
        yield connected


@pytest.fixture
def sources(tmp_path):
    write(tmp_path, {"model.pt2": Script().model_dump_json(), "data.npz": "data"})
    return tmp_path / "model.pt2", tmp_path / "data.npz"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_text("latin-1") for path in files}


def deliver(out, files, inputs=(), overwrite=True):
    """As from a server, which sends pretrained/ as a zip."""
    with Destination(out, overwrite, inputs).staged() as scratch:
        for name, text in files.items():
            if name.startswith("pretrained/"):
                with zipfile.ZipFile(scratch / "pretrained.zip", "a") as archive:
                    archive.writestr(name.removeprefix("pretrained/"), text)
            else:
                write(scratch, {name: text})


def assert_kept_aside(out, files, **options):
    """The folder is as it was, but for a new one with the whole result, which the error names."""
    before = read(out)
    with pytest.raises(prunery.InputError, match="would replace") as caught:
        deliver(out, files, **options)
    [aside] = out.glob("result-*")
    assert str(aside) in caught.value.remedy
    assert read(out) == before | {f"{aside.name}/{name}": text for name, text in files.items()}


def test_a_result_replaces_the_earlier_one_whole_and_leaves_what_the_user_added(out):
    deliver(out, FIRST)
    write(out, mine := {"notes.txt": "mine", "model.bin": "mine", "pretrained/README.md": "mine"})
    deliver(out, SECOND)
    assert read(out) == SECOND | mine and not (out / "pretrained/1_Pooling").exists()
    deliver(out, {"model.pt2": "3"})
    assert read(out) == {"model.pt2": "3"} | mine


@pytest.mark.parametrize(
    "name", ["model.pt2", "tokenizer.json", "pretrained/config.json", "pretrained/x.pth", "pretrained"]
)
def test_the_users_own_file_under_a_results_name_stays(out, name):
    write(out, {name: "mine"})
    with pytest.raises(prunery.InputError, match=name.partition("/")[0]):
        Destination(out, True).check(expected_files("hf:some/model", None))
    assert_kept_aside(out, SECOND)


@pytest.mark.parametrize("name", ["model.pt2", "pretrained/config.json"])
def test_a_file_that_was_changed_since_is_the_users(out, name):
    deliver(out, FIRST)
    write(out, {name: "x"})
    with pytest.raises(prunery.InputError, match=name):
        Destination(out, True).check(expected_files("hf:some/model", None))
    assert_kept_aside(out, SECOND)
    deliver(out, {"report.json": "3"})
    assert (out / name).read_text() == "x" and not (out / "model.onnx").exists()


def test_a_users_file_that_equals_the_results_stays_the_users(out):
    write(out, {"tokenizer.json": "2"})
    deliver(out, SECOND)
    deliver(out, FIRST)
    assert read(out) == FIRST | {"tokenizer.json": "2"}


@pytest.mark.parametrize("given", ["out/model.pt2", "out/pretrained", "out", "link", "yolo:out/model.pt2"])
def test_an_input_stays_though_a_result_wrote_it(out, given, monkeypatch):
    monkeypatch.chdir(out.parent)
    deliver(out, FIRST)
    os.symlink("out/model.pt2", "link")
    with pytest.raises(prunery.InputError, match="its own input"):
        Destination(out, True, [given]).check(["model.pt2", "pretrained"])
    assert_kept_aside(out, SECOND, inputs=[given])


def test_an_input_is_not_cleared_away_and_a_folder_around_the_result_is_no_obstacle(out):
    deliver(out, FIRST)
    deliver(out, {"model.pt2": "2"}, inputs=[out / "pretrained", out.parent])
    assert read(out) == {name: "1" for name in FIRST if "/" in name} | {"model.pt2": "2"}


def test_without_overwrite_a_result_that_arrived_meanwhile_stays(out):
    deliver(out, FIRST)
    assert_kept_aside(out, SECOND, overwrite=False)


def test_a_list_cannot_name_a_file_outside(out, tmp_path):
    deliver(out, FIRST)
    write(tmp_path, {"beside/mine": "mine"})
    (out / "link").symlink_to(mine := tmp_path / "beside")
    names = ["../beside/mine", str(mine / "mine"), "pretrained/../../beside/mine", "link/mine"]
    added = [{"name": name, "sha256": checksum(mine / "mine")} for name in names]
    (out / MANIFEST).write_text(json.dumps(json.loads((out / MANIFEST).read_text()) + added))
    deliver(out, SECOND)
    assert read(mine) == {"mine": "mine"} and read(out) == SECOND


@pytest.mark.parametrize("text", ["", "{}", '["model.pt2"]', '[{"name": 1, "sha256": []}]'])
def test_a_damaged_list_vouches_for_nothing(out, text):
    deliver(out, FIRST)
    (out / MANIFEST).write_text(text)
    assert_kept_aside(out, SECOND)


@pytest.mark.parametrize("name", ["model.pt2", "pretrained"])
def test_a_file_that_was_moved_away_and_linked_back_is_the_users(out, tmp_path, name):
    deliver(out, FIRST)
    (tmp_path / "kept").mkdir()
    (out / name).symlink_to((out / name).rename(tmp_path / "kept" / name))
    assert_kept_aside(out, SECOND)
    assert (out / name).is_symlink() and set(read(tmp_path / "kept").values()) == {"1"}


def test_a_download_that_fails_halfway_leaves_the_earlier_result(out):
    deliver(out, FIRST)
    with pytest.raises(ConnectionError), Destination(out, True).staged() as scratch:
        write(scratch, {"model.pt2": "2"})
        raise ConnectionError
    assert read(out) == FIRST


def test_a_replacement_that_was_interrupted_can_be_repeated(out, monkeypatch):
    deliver(out, FIRST)
    move = type(out).replace

    def fail_at_the_last(source, target):
        if target.name == "tokenizer.json":
            raise KeyboardInterrupt
        return move(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(out), "replace", fail_at_the_last)
        deliver(out, SECOND)
    deliver(out, FIRST)
    assert read(out) == FIRST


def test_a_folder_that_was_emptied_but_for_the_hidden_list_is_empty(out):
    deliver(out, {"model.pt2": "1"})
    (out / "model.pt2").unlink()
    Destination(out, False).check(["model.pt2"])


def write_without_a_list(out):
    report = {"spec": {"latency": {"runtime": "openvino"}}, "shipped": "model.xml", "verified": True}
    write(out, dict.fromkeys([*FIRST, "model.xml", "model.bin", "report.html", "preprocessing.json"], "1"))
    with zipfile.ZipFile(out / "model.pt2", "w") as archive:
        archive.writestr("model/extra/preprocessing.json", "1")
    write(out, {"report.json": json.dumps(report | {"onnx": {"written": True}, "pretrained": "stock"})})


def test_a_result_without_a_list_is_known_by_its_report(out):
    write(out, mine := {"tokenizer.json": "mine", "model.inductor.pt2": "mine", "pretrained/notes.md": "mine"})
    write_without_a_list(out)
    deliver(out, {"model.pt2": "2"})
    assert read(out) == mine | {"model.pt2": "2"}


def test_in_a_result_without_a_list_a_later_file_is_the_users(out, monkeypatch):
    monkeypatch.setattr(_manifest, "_PLACING_SECONDS", 0)
    write_without_a_list(out)
    while (out / "pretrained/config.json").stat().st_ctime <= (out / "report.json").stat().st_ctime:
        write(out, {"pretrained/config.json": "mine"})
    assert_kept_aside(out, SECOND)


def test_the_users_own_report_is_no_results(out):
    write(out, {"report.json": '{"accuracy": 0.9, "pretrained": true}', "model.pt2": "mine"})
    assert_kept_aside(out, SECOND)


def test_a_file_that_is_added_afterwards_joins_the_list(out):
    deliver(out, FIRST)
    for text in ("once", "again"):
        with Destination(out, True).adding("model.pt"):
            write(out, {"model.pt": text})
    deliver(out, SECOND)
    assert read(out) == SECOND
    write(out, {"model.pt": "mine"})
    with pytest.raises(prunery.InputError, match=r"model\.pt\b"), Destination(out, True).adding("model.pt"):
        pytest.fail("It would have been written.")


def test_every_runtimes_files_are_foreseen():
    for name, runtime in runtimes().items():
        assert {runtime.shipped, *runtime.companions} <= {"model.pt2", *RUNTIME_FILES.get(name, ())}


@pytest.mark.parametrize(("name", "options"), [("model.pt2", {}), ("model.bin", {"runtime": "openvino"})])
def test_a_clash_is_refused_before_a_job_exists(client, sources, out, name, options):
    write(out, {name: "mine"})
    before = [job.id for job in client.jobs(limit=1)]
    with pytest.raises(prunery.InputError, match=name):
        client.prune(*sources, out=out, overwrite=True, **options)
    assert [job.id for job in client.jobs(limit=1)] == before and read(out) == {name: "mine"}


def test_prune_download_and_save_keep_the_users_files(client, sources, out, tmp_path):
    write(out, mine := {"tokenizer.json": "mine", "pretrained/config.json": "mine"})
    result = client.prune(*sources, out=out, overwrite=True, trials=1, progress=False)
    assert mine.items() < read(out).items()

    # The copy holds the user's files as theirs, and the result's as the result's.
    copy = result.save(tmp_path / "copy").folder
    assert read(result.save(copy, overwrite=True).folder) == read(out)
    deliver(copy, {"model.pt2": Script(salt="pruned once").model_dump_json()})
    assert read(copy).keys() == {"model.pt2", *mine}

    # A later process knows a job's input by its checksum.
    job = client.submit(copy / "model.pt2", sources[1], trials=1, progress=False).wait(progress=False)
    for known in (job, client.job(job.id)):
        with pytest.raises(prunery.InputError, match=r"input.*model\.pt2"):
            known.download(copy, overwrite=True)
    assert read(copy).keys() == {"model.pt2", *mine}
