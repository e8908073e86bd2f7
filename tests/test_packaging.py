"""Installs stepwatch afresh, away from the checkout. Each install compiles it, hence the soak."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
from jobs import ON_LOOPBACK, TESTS, Job

pytestmark = pytest.mark.soak

CHECKOUT = TESTS.parent


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def image():
    """A fresh environment without torch, in a folder that any user may enter."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        yield folder


def lend_torch(image):
    """Links this environment's packages, but for stepwatch, so that torch is not fetched again."""
    (site,) = image.glob("venv/lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "stepwatch" not in package.name and not (site / package.name).exists():
            (site / package.name).symlink_to(package)


def train(image, prefix=(), **variables):
    work = image / "work"
    work.mkdir()
    work.chmod(0o777)
    script = shutil.copy(TESTS / "scripts" / "loop.py", image)
    job = Job(work)
    launch = ("run", f"--dir={job.record}", "--hang-timeout=3", *ON_LOOPBACK, "--nproc-per-node=2")
    job.start(
        *prefix, image / "venv/bin/stepwatch", *launch, script, "sleep", PYTHONPATH="", **variables
    )
    assert job.wait() == [70]
    assert "HANG at step 5: rank 1" in job.output, job.output
    assert "not seen" not in job.output
    return job


def test_it_installs_from_a_git_url(image):
    run(image / "venv/bin/pip", "install", f"git+file://{CHECKOUT}")
    lend_torch(image)
    assert "building the adapter" in train(image).output


def test_a_wheel_reads_without_torch_and_after_setup_needs_no_compiler_or_write_access(image):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={image / 'raw'}", CHECKOUT)
    run("auditwheel", "repair", f"--wheel-dir={image / 'wheel'}", *image.glob("raw/*.whl"))
    run(image / "venv/bin/pip", "install", *image.glob("wheel/*.whl"))
    stepwatch = image / "venv/bin/stepwatch"
    report = subprocess.run([stepwatch, "report", TESTS / "records/version-1"], capture_output=True)
    assert (report.returncode, report.stdout[:15]) == (1, b"HANG at step 20")
    assert b"pip install torch" in subprocess.run([stepwatch, "setup"], capture_output=True).stderr

    lend_torch(image)
    assert run(stepwatch, "setup").startswith(str(image))
    prefix = ()
    if os.geteuid() == 0:
        # The capability lets that user read a Python and a torch that live under root's home.
        user = ("--reuid=65534", "--regid=65534", "--clear-groups")
        may_read = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        prefix = (shutil.which("setpriv"), *user, *may_read)
    assert (
        "building the adapter"
        not in train(image, prefix, PATH="/nonexistent", HOME="/nonexistent").output
    )
