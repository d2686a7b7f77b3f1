import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import prunery
from search.spec import JobSpec
from service.cli import searching
from service.reporting.spec_flags import SPEC_FIELDS
from tests.service.fake_engine import Script
from tests.service.gated_engine import Gate
from tests.service.servers import Program, Server, fake_settings, free_port, wait_for

PRUNERY = str(Path(sys.executable).with_name("prunery"))
RUN = ("run", "model.pt2", "--data", "data.npz", "--out", "out")


def test_a_met_goal_exits_0_with_a_table(cli, folder, fake_server):
    ran = cli(*RUN, "--macs", 0.9, "--trials", 2, "--server", fake_server)
    assert ran.code == 0
    assert re.search(r"accuracy +90\.00 +\d\d\.\d\d +-\d\.\d\d points", ran.out) and "Goal met." in ran.out
    assert {"model.pt2", "model.onnx", "weights.safetensors", "recipe.json", "report.json"} <= set(os.listdir("out"))


def test_an_int8_job_ends_with_int8_alone_beside_it(cli, folder, fake_server):
    goal = ("--latency-ms", 0.8, "--size-mb", 0.09)
    ran = cli(*RUN, "--precision", "auto", "--rescale", *goal, "--trials", 3, "--server", fake_server)
    assert ran.code == 0
    for line in (
        r"Dense +int8 alone +Pruned \+ int8",
        r"accuracy +90\.00 +89\.75 +\d\d\.\d\d",
        r"Speed-up +1\.00x +2\.00x +\d\.\d\dx",
        r"File size +0\.400 MB +0\.100 MB +0\.0\d+ MB",
        r"Ship model\.onnx: static int8 in 2 of 3 layers\.",
    ):
        assert re.search(line, ran.out), ran.out
    expected = JobSpec(
        goal={"latency_ms": 0.8, "size_mb": 0.09}, budget={"trials": 3}, precision="auto", cuts={"rescale": True}
    )
    assert json.loads((folder / "out" / "report.json").read_text())["spec"] == expected.model_dump(mode="json")


def test_a_float_job_ends_with_what_int8_would_add(cli, folder, fake_server):
    ran = cli(*RUN, "--runtime", "onnxruntime", "--macs", 0.9, "--trials", 1, "--server", fake_server)
    assert "int8 alone" not in ran.out and "Ship model.onnx: float." in ran.out
    assert re.match(r"With int8 .* 2\.\d\dx in place of 1\.\d\dx.*89\.75.*--precision auto", ran.out.splitlines()[-1])


def test_a_missed_goal_exits_3_and_still_writes_the_model(cli, folder, fake_server, monkeypatch):
    monkeypatch.setenv("PRUNERY_SERVER", fake_server)
    ran = cli(*RUN, "--macs", 0.01, "--trials", 1, "--json", "--name", "[bold]mine[/x]")
    report = json.loads(ran.out)
    assert (ran.code, report["goal_met"]) == (3, False) and (folder / "out" / "model.pt2").exists()

    assert re.search(rf"{report['job']} +\[bold]mine\[/x] +succeeded, goal missed", cli("jobs").out)
    assert json.loads(cli("jobs", "--json").out)[0]["id"] == report["job"]
    assert cli("download", report["job"], "--out", "out").code == 2
    assert cli("download", report["job"], "--out", "out", "--overwrite").code == 0
    assert cli("download", report["job"], "--out", "again", "--wait").code == 3


def test_flags_override_the_spec_file(cli, folder, fake_server):
    (folder / "job.yaml").write_text("goal: {macs: 0.1, max_drop: 9}\nbudget: {trials: 1}\ncuts: {alignment: 8}\n")
    (folder / "labels.json").write_text('{"cat": 3}')
    ran = cli(
        *(*RUN, "--server", fake_server, "--json", "--spec", "job.yaml", "--macs", 0.9, "--no-depth", "--keep-code"),
        *("--keep", "a.*", "--keep", "b", "--max-ratio", "c.*=0.25", "--runtime", "onnxruntime", "--no-fine-tune"),
        *("--size", "32x48", "--mean", "0.1,0.2,0.3", "--label-map", "labels.json", "--label-map", "dog=5"),
    )
    expected = JobSpec(
        goal={"macs": 0.9, "max_drop": 9},
        budget={"trials": 1},
        latency={"runtime": "onnxruntime"},
        cuts={"alignment": 8, "depth": False, "keep_code": True, "keep": ["a.*", "b"], "max_ratio": {"c.*": 0.25}},
        data={"size": [32, 48], "mean": [0.1, 0.2, 0.3], "label_map": {"cat": 3, "dog": 5}},
        fine_tune=False,
    )
    assert json.loads(ran.out)["spec"] == expected.model_dump(mode="json")


def test_every_field_of_the_spec_has_a_flag():
    fields = set()
    for name, value in searching.RunSpec().model_dump().items():
        fields |= {f"{name}.{inner}" for inner in value} if isinstance(value, dict) else {name}
    assert fields == set(SPEC_FIELDS.values())
    assert SPEC_FIELDS.keys() <= searching.run.__annotations__.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*RUN, "--macs", 50), r"--macs: .*Did you mean 0\.5"),
        ((*RUN, "--macs", 0.5, "--speedup", 2), "Give one of them"),
        ((*RUN, "--runtime", "tensorrt"), "--runtime: .*'tensorrt'.*onnxruntime"),
        ((*RUN, "--runtime", "inductor"), r"runtime inductor\.\nInstall a C\+\+ compiler"),
        ((*RUN, "--runtime", "torch", "--precision", "int8"), "torch has no int8"),
        ((*RUN, "--precision", "half"), "--precision: .*'auto'"),
        ((*RUN, "--mean", "grey"), "--mean: .*number"),
        ((*RUN, "--max-ratio", "0.5"), "gives no ratio"),
        ((*RUN, "--spec", "misspelt.yaml"), r"misspelt\.yaml, goal: .*Did you mean 'speedup'"),
        ((*RUN, "--spec", "data.npz"), "does not hold a mapping"),
        ((*RUN, "--test", "nowhere"), "no file or folder nowhere"),
        ((*RUN, "--server", "127.0.0.1", "--home", "h"), "Both --server and --home"),
        ((*RUN, "--out", "."), "--overwrite"),
        ((*RUN, "--out", "data.npz/out"), "Cannot write"),
        (("run", "resnet18", *RUN[2:]), "timm:resnet18"),
        (("prune", "model.pt2", "--ratio", 30, "--out", "out"), r"Did you mean 0\.3"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(arguments, message, cli, folder, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (folder / "misspelt.yaml").write_text("goal:\n  speed_up: 2\n")
    ran = cli(*arguments)
    assert (ran.code, ran.out) == (2, "") and re.search(message, ran.err)
    assert not (folder / "home").exists() and not (folder / "out").exists()


def test_failures_that_only_the_server_sees(cli, folder, fake_server):
    (folder / "model.pt2").write_text("not a model")
    ran = cli(*RUN, "--server", fake_server, "--json")
    assert (ran.code, json.loads(ran.out)["error"]["code"]) == (2, "not_a_model")
    assert cli("cancel", "0" * 12, "--server", fake_server).code == 2
    assert cli(*RUN, "--server", f"http://127.0.0.1:{free_port()}").code == 1


def interrupted(folder, *arguments, after, **options):
    """The exit code and the output of a command that gets Ctrl-C once it has printed `after`."""
    with Program([PRUNERY, *arguments], folder / "log", **options) as program:
        wait_for(lambda: after in program.log.read_text() or program.process.poll() is not None)
        program.process.send_signal(signal.SIGINT)
        return program.process.wait(60), program.log.read_text()


def test_ctrl_c_detaches_from_a_remote_job(cli, folder, fake_server):
    (folder / "model.pt2").write_text(Script(hang=[0]).model_dump_json())
    code, output = interrupted(folder, *RUN, "--server", fake_server, after="Trial 0")
    job = prunery.Client(fake_server).job(re.search(r"prunery cancel (\w+)", output)[1])
    try:
        assert (code, job.status) == (1, "running")
    finally:
        cancelled = cli("cancel", job.id, "--server", fake_server, "--json")
    assert json.loads(cancelled.out)["status"] == "cancelled"


def test_ctrl_c_cancels_a_local_job_and_keeps_its_best(folder):
    (folder / "model.pt2").write_text(Script(hang=[2]).model_dump_json())
    for name in ("search", "service", "pruning"):  # The user's own, which no process of ours may import.
        (folder / f"{name}.py").write_text("raise SystemExit(9)")
    environment = fake_settings(folder / "home").environment()
    code, output = interrupted(folder, *RUN, after="Trial 2, cut", env=environment)
    assert code == 1 and "best model so far" in output and "Traceback" not in output
    assert json.loads((folder / "out" / "report.json").read_text())["trial"] in (0, 1)
    listed = subprocess.run([PRUNERY, "jobs", "--json"], env=environment, capture_output=True, check=True)
    assert [job["status"] for job in json.loads(listed.stdout)] == ["cancelled"]


def test_a_terminal_gets_a_live_bar(folder, fake_server):
    gate, bar = Gate(folder), re.compile(rb"Searching.*\d+%.*best \d\d\.\d\d at")
    (folder / "model.pt2").write_text(gate.script.model_dump_json())
    ours, theirs = pty.openpty()
    command = [PRUNERY, *RUN, "--trials", "3", "--server", fake_server]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # How Linux says that the other side has closed.
            while chunk := os.read(ours, 4096):
                screen += chunk
                if bar.search(screen):
                    gate.open()
    os.close(ours)
    assert process.returncode == 0
    assert bar.search(screen)


def test_serve_worker_and_tokens_work_together(cli, folder, monkeypatch):
    server = Server(fake_settings(folder / "home", require_token=True))
    server.command = [PRUNERY, "serve", "--workers", "0"]
    secret = cli("token", "create", "ci").out.strip()
    with server, Program([PRUNERY, "worker"], folder / "worker.log", env=server.settings.environment()):
        assert cli("jobs", "--server", server.url).code == 2
        monkeypatch.setenv("PRUNERY_TOKEN", secret)
        assert cli(*RUN, "--trials", 1, "--server", server.url).code == 0
        assert [token["name"] for token in json.loads(cli("token", "list", "--json").out)] == ["ci"]
        assert cli("token", "revoke", "ci").code == 0
        assert cli("jobs", "--server", server.url).code == 2
        assert server.url in server.log.read_text()
