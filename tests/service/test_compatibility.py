import pytest
from alembic import command

from service.state.backend import open_database
from service.state.database import alembic_config
from tests.service.client import Api
from tests.service.servers import Server, fake_settings
from tests.service.snapshots import INTERFACE, STORED, interface, restore_home


def test_the_rest_api_and_the_sdk_keep_their_promises(tmp_path):
    broken = set(INTERFACE.read_text().splitlines()) - interface(tmp_path)
    assert not broken, "If these are meant to go, run: python -m tests.service.snapshots interface"


def test_the_migrations_build_the_tables(new_settings):
    with open_database(new_settings()) as database, database.write() as db:
        command.check(alembic_config(db))


@pytest.mark.parametrize("stored", sorted(STORED.glob("home-*")), ids=lambda path: path.name)
def test_an_earlier_home_opens_and_its_jobs_go_on(stored, tmp_path):
    facts = restore_home(stored, tmp_path)
    headers = {"Authorization": f"Bearer {facts['token']}"}
    with Server(fake_settings(tmp_path, require_token=True)) as server, Api(server.url, headers=headers) as api:
        assert api.job(facts["ended"])["best"]["pruned"]["metric"] == facts["metric"]
        assert api.check_files(facts["ended"])
        api.post(f"/jobs/{facts['ended']}/extend", json={"trials": 1})
        for job_id, trials in ((facts["stopped"], 2), (facts["ended"], 3)):
            assert api.ended(job_id)["status"] == "succeeded"
            assert len(api.trials(job_id, "succeeded")) == trials
