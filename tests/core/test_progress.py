import itertools
import subprocess
import sys

import pytest
import tqdm.std

from conceptlens.core import progress


@pytest.fixture
def work(monkeypatch, capsys):
    """Take steps of so many seconds, of which there would be four, and give what was shown."""
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)

    def shown(steps, *, seconds=10, total=4, enabled=True):
        clock, now = itertools.count(seconds, seconds), 0
        monkeypatch.setattr(tqdm.std, "time", lambda: now)
        with progress.track("Masks", total, enabled=enabled) as advance:
            for _ in range(steps):
                now = next(clock)
                advance(1)
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    return shown


def test_a_log_gets_a_line_now_and_then(work):
    lines = [line for line in work(3).splitlines() if line]
    assert lines == ["Masks: 2 of 4, 00:20 left", "Masks: 3 of 4, 00:10 left"]
    assert [*filter(None, work(3, total=None).splitlines())] == ["Masks: 2 done", "Masks: 3 done"]
    assert work(3, total=1).startswith("\rMasks: 2 of 1")


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_watcher_gets_one_line_that_is_rewritten_and_cleared(work, monkeypatch, place):
    if place == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    _, first, second, *cleared = work(2).split("\r")
    assert "1/4 [00:10<00:30" in first and "2/4 [00:20<00:20" in second
    assert cleared and not "".join(cleared).strip(" ")
    assert work(4, seconds=0.1) == work(4, enabled=False) == ""


def test_progress_leaves_the_start_of_processes_to_the_program():
    code = (
        "import multiprocessing, threading; from conceptlens.core.progress import track\n"
        "with track('Masks', 1, enabled=True): assert threading.active_count() == 1\n"
        "multiprocessing.set_start_method('spawn')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
