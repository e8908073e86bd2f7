"""Building the adapter: when it happens, and what it says when it cannot."""

import pytest
import torch

from stepwatch import adapter


@pytest.fixture
def other_torch(tmp_path):
    """Makes the installed torch look like another build, as after an upgrade."""
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.util, sys\n"
        f"path = {torch.version.__file__!r}\n"
        "spec = importlib.util.spec_from_file_location('torch.version', path)\n"
        "version = sys.modules['torch.version'] = importlib.util.module_from_spec(spec)\n"
        "spec.loader.exec_module(version)\n"
        "version.__version__ = '2.11.0a0+git1234'\n"
        "sys.addaudithook(lambda event, _: event == 'import' and 'torch' in sys.modules\n"
        "    and setattr(sys.modules['torch'], 'version', version))\n"
    )
    installed = adapter.ensure().parent
    before = set(installed.iterdir())
    yield {"PYTHONPATH": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"}
    for built in set(installed.iterdir()) - before:
        built.unlink()


def test_another_torch_build_repairs_itself_once_for_all_ranks(job, other_torch):
    assert job.run_by_hand(
        "loop.py", "none", "3", STEPWATCH_DIR=job.record, **other_torch
    ).wait() == [0, 0]
    assert job.output.count("building the adapter for torch 2.11.0a0+git1234") == 1
    assert [rank.collectives for rank in job.report.ranks] == [3, 3]


def test_with_no_compiler_run_stops_before_launch_and_names_the_remedy(job, other_torch):
    assert job.run("loop.py", "none", PATH="/nonexistent", CXX="", **other_torch).wait() == [2]
    assert "apt-get install g++" in job.output
    assert "finished step" not in job.output


def test_with_a_failing_compiler_other_launchers_say_so_and_train_on(job, other_torch):
    job.run_by_hand(
        "loop.py", "none", "3", ranks=1, STEPWATCH_DIR=job.record, CXX="false", **other_torch
    )
    assert job.wait() == [0]
    assert job.output.count("NOT RECORDING") == 1
    assert "finished step 2" in job.output


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(adapter.SetupError, match=r"install torch 2\.11 or newer"):
        adapter.ensure()
