import gc
import os
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd
import pytest
import torch

import conceptlens as cl
from conceptlens.interactions.cache.store import GameStore
from conceptlens.interactions.study.protocol import Protocol
from tests.interactions.study.test_study import INPUTS, LABELS, OPTIONS, REFERENCE, network

KILLED_RUN = """
import os, signal, sys
import conceptlens as cl
from conceptlens.interactions.study.protocol import Protocol
from tests.interactions.study.test_study import INPUTS, LABELS, OPTIONS, network

play, count = Protocol.play, iter(range(99))
Protocol.play = lambda *a: play(*a) if next(count) < 20 else os.kill(os.getpid(), signal.SIGKILL)
cl.study(network(), INPUTS, LABELS, cache=sys.argv[1], **OPTIONS)
"""


@pytest.fixture
def played(monkeypatch):
    games, play = [], Protocol.play
    monkeypatch.setattr(Protocol, "play", lambda *given: games.append(given[-1]) or play(*given))
    return games


def frame(model, **options):
    return cl.study(model, INPUTS, LABELS, **{**OPTIONS, **options}).to_frame()


def test_a_killed_run_resumes_without_repeating_or_losing_a_game(tmp_path, played, capsys, request):
    run = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path], cwd=request.config.rootpath)
    assert run.returncode == -signal.SIGKILL
    resumed = frame(network(), cache=tmp_path, progress=True)
    assert len(played) == 63 - 20
    assert "43 of 63 sets of masks" in capsys.readouterr().err
    pd.testing.assert_frame_equal(resumed, frame(network()))


def test_nothing_stale_is_reused(tmp_path, played):
    frame(network(), cache=tmp_path)
    reweighted, hooked = network(), network()
    reweighted[0].weight.data[0, 0] += 1e-15
    hooked[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    for model, options, games in [
        (network(), {}, 0),
        (reweighted, {}, 63),
        (hooked, {}, 63),
        (network(), {"baseline": cl.Tau(0.5)}, 63),
        (network(), {"score": "logit"}, 63),
        (network(), {"noise": 0.1}, 45),
        (network(), {"attack": cl.PGD(steps=2)}, 9),
    ]:
        played.clear()
        frame(model, cache=tmp_path, **options)
        assert len(played) == games


@pytest.mark.parametrize(
    ("damage", "games"),
    [
        ("UPDATE batches_1 SET content = zeroblob(length(content)) WHERE rowid = 9", 1),
        ("UPDATE batches_1 SET content = substr(content, 1, 13) WHERE rowid = 9", 1),
        ("UPDATE batches_1 SET content = 7 WHERE rowid = 1", 63),  # The model's own probes.
    ],
)
def test_a_damaged_game_is_played_again(tmp_path, played, damage, games):
    expected = frame(network(), cache=tmp_path)
    with closing(sqlite3.connect(tmp_path / "games.sqlite")) as database:
        database.executescript(damage)
    played.clear()
    pd.testing.assert_frame_equal(frame(network(), cache=tmp_path), expected)
    assert len(played) == games


@pytest.mark.parametrize(
    "damage", [lambda b: b"text" + b, lambda b: b[:9000], lambda b: b[:8192] + bytes(len(b) - 8192)]
)
def test_a_damaged_database_is_set_aside(tmp_path, damage):
    expected, file = frame(network(), cache=tmp_path), tmp_path / "games.sqlite"
    gc.collect()  # The store closes with its study.
    file.write_bytes(damage(file.read_bytes()))
    found = cl.study(network(), INPUTS, LABELS, cache=tmp_path, **OPTIONS)
    pd.testing.assert_frame_equal(found.to_frame(), expected)
    assert any("was damaged" in note for note in found.notes)


def test_the_games_of_more_samples_are_not_held_in_memory():
    def peak(samples):
        inputs = REFERENCE[:samples].repeat(1, 3)[:, :11].numpy()
        tracemalloc.start()
        cl.study(
            lambda x: x.max(axis=1), inputs, [0] * samples, baseline=0, noise=0, progress=False
        )
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    few, one_game = peak(40), 8 * 2**11
    # Twice, since one of the interpreter's own tables may happen to grow during a run.
    assert min(peak(200), peak(200)) - few < 160 * one_game / 4


def test_a_cluster_gives_the_local_numbers_even_when_a_worker_dies(monkeypatch):
    distributed = pytest.importorskip("distributed")

    class Own(torch.nn.Sequential):
        """Workers cannot import this."""

    model, early = Own(*network()), Own(*network(1))
    expected = frame(model, checkpoints={"1": early})
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        pd.testing.assert_frame_equal(
            frame(model, checkpoints={"1": early}, client=client), expected
        )
        victim, stored, store = cluster.workers[0].process.process, [], GameStore.__setitem__

        def store_then_kill(*given):
            stored.append(store(*given))
            if len(stored) == 15:
                victim.kill()

        monkeypatch.setattr(GameStore, "__setitem__", store_then_kill)
        found = frame(model, checkpoints={"1": early}, client=cluster.scheduler_address)
        assert victim.exitcode == -signal.SIGKILL
    pd.testing.assert_frame_equal(found, expected)


def test_a_game_that_kills_its_workers_is_named():
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    home = os.getpid()

    def model(x):
        return x.sum(axis=1) if os.getpid() == home else os._exit(1)

    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.raises(cl.ConceptLensError, match="killed every worker"),
    ):
        cl.study(model, INPUTS.numpy(), [0] * len(INPUTS), baseline=0, noise=0, client=client)


def test_a_store_is_closed_by_whichever_thread_collects_it(tmp_path):
    store = GameStore(tmp_path)
    with ThreadPoolExecutor(1) as other:
        other.submit(store.close).result()
    with pytest.raises(cl.ConceptLensError, match="closed"):
        store.get("key", 1)
