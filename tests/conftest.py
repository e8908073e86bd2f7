import os

import pytest
from hypothesis import settings
from jobs import Job

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A module's tests may share a job, so they stay on one worker. The drills are too many."""
    for item in items:
        if item.path.name != "test_drills.py":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True)
def _no_inherited_options(monkeypatch):
    for name in [name for name in os.environ if name.startswith("STEPWATCH_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()
    if job.processes:
        print(job.output)  # pytest shows it if the test failed


@pytest.fixture(scope="module")
def module_job(tmp_path_factory):
    """For one job that several tests examine, since each costs seconds of importing torch."""
    job = Job(tmp_path_factory.mktemp("job"))
    yield job
    job.kill()
