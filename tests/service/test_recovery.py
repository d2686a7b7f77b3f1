"""Processes that stop, die or freeze lose no job and no finished trial."""

import signal
from contextlib import suppress

import psutil

from service.state.backend import open_database
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Server, Worker, is_alive, wait_for


def first_results(api, job_id):
    """The fake engine never gives the same divergence twice, so a trial that ran again would show."""
    return {trial["number"]: trial["divergence"] for trial in api.trials(job_id, "succeeded")}


def test_a_job_survives_sigkill_of_the_server(new_settings):
    with Server(new_settings()) as server, Api(server.url) as api:
        job_id = api.submit(Script(seconds=0.3), trials=8, fine_tune=False)
        wait_for(lambda: len(first_results(api, job_id)) >= 2)
        finished, family = first_results(api, job_id), server.family()
        server.kill()
        wait_for(lambda: not any(map(is_alive, family)))

        server.start()
        wait_for(lambda: len(first_results(api, job_id)) >= 5)
        finished = first_results(api, job_id) | finished
        for process in server.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.kill()

        server.start()
        job = api.ended(job_id)
        assert job["status"] == "succeeded"
        assert job["progress"]["trials_finished"] == 8
        assert finished.items() <= first_results(api, job_id).items()
        assert len(first_results(api, job_id)) == 8
        assert api.check_files(job_id)
        # The job may have ended before the last start, and the new worker is then still on its way.
        wait_for(lambda: len(list((server.settings.home / "scratch").iterdir())) == 2)


def test_work_moves_on_from_a_frozen_a_stopped_and_a_killed_worker(new_settings):
    settings = new_settings(lost_after_seconds=3)
    workers = [Worker(settings).start(wait=False) for _ in range(2)]
    by_pid = {worker.process.pid: worker for worker in workers}

    def busy_worker(other_than=None):
        pids = [worker["pid"] for worker in api.workers() if worker["activity"] == "Trial 0"]
        return pids and by_pid[pids[0]] is not other_than and by_pid[pids[0]]

    try:
        with Server(settings, workers=0) as server, Api(server.url) as api:
            wait_for(lambda: len(api.workers()) == 2)
            job_id = api.submit(Script(hang=[0]), trials=1)
            first = wait_for(busy_worker)
            wait_for(lambda: any(line.startswith("Trial 0, cut") for line in api.log(job_id)))
            computing = first.family()[-1]

            freeze(first, settings)
            second = wait_for(lambda: busy_worker(other_than=first))
            first.process.send_signal(signal.SIGCONT)
            wait_for(lambda: not is_alive(computing))
            wait_for(lambda: len(api.workers()) == 2)

            second.stop()
            assert second.process.returncode == 0
            assert wait_for(lambda: busy_worker(other_than=second)) is first

            family = first.family()
            first.kill()
            wait_for(lambda: not any(map(is_alive, family)))
            wait_for(lambda: api.job(job_id)["waiting_for"])
            assert [trial["status"] for trial in api.trials(job_id)] in (["running"], ["queued"])
    finally:
        for worker in workers:
            worker.stop()


def freeze(worker, settings):
    """On SQLite, a process frozen inside a write stops everyone, so freeze it between two."""
    with open_database(settings) as database, database.write():
        worker.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: worker.family()[0].status() == psutil.STATUS_STOPPED)
