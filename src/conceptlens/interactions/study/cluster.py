"""Playing games on Dask distributed."""

import itertools
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.interactions.study.protocol import Protocol, Sample
from conceptlens.network.network import Network

# A key, the sample, and the name of one of its games.
Job = tuple[str, Sample, str]

_QUEUED_FOR_A_THREAD = 3


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """The user's client, or one to the scheduler at their address for the length of the study."""
    if not isinstance(client, str):
        yield client
        return
    distributed = import_extra("distributed", extra="cluster", purpose="Running on a cluster")
    try:
        own = distributed.Client(client, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConceptLensError(
            f"No scheduler answers at {client}. Start one with `dask scheduler`, and give the "
            "address that it prints."
        ) from error
    with own:
        yield own


def play_on_cluster(
    client: Any, network: Network, protocol: Protocol, jobs: Iterator[Job]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each job's key and scores as it finishes. Only a few jobs are in flight at a time."""
    first = next(jobs, None)
    if first is None:
        return
    distributed = import_extra("distributed", extra="cluster", purpose="Running on a cluster")
    try:
        client.wait_for_workers(1, timeout=60)
    except TimeoutError as error:
        raise ConceptLensError(
            "The cluster has no worker. Start one with `dask worker`."
        ) from error
    # A task, not scattered data: a worker fetches it once, and it outlives any worker's death.
    parcel = _pack((network.bundle, network.given_batch_size, protocol), network, protocol)
    player = client.submit(_Player, parcel, pure=False)
    waiting, running = itertools.chain([first], jobs), distributed.as_completed(loop=client.loop)

    def fill() -> None:
        room = _QUEUED_FOR_A_THREAD * max(sum(client.nthreads().values()), 1) - running.count()
        for key, sample, game in itertools.islice(waiting, max(room, 0)):
            running.add(client.submit(_Player.play, player, key, sample, game, pure=False))

    try:
        fill()
        for future in running:
            yield future.result()
            fill()
    except distributed.KilledWorker as error:
        client.cancel(player)  # With it go the other games, which would kill more workers.
        raise ConceptLensError(
            "A game ended every worker that played it, as when memory runs out. Give a smaller "
            "batch_size (--batch-size) or the workers more memory; their logs have the cause."
        ) from error
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise ConceptLensError(
            "The cluster went away or cancelled a game. Run the study again: with cache= (--cache) "
            "it resumes where it stopped."
        ) from error


class _Player:
    """A model on a worker, unpacked on first use. Its games run one at a time."""

    def __init__(self, parcel: bytes) -> None:
        self._parcel, self._lock = parcel, threading.Lock()
        self._unpacked: tuple[Network, Protocol] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Player, (self._parcel,)

    def play(self, key: str, sample: Sample, game: str) -> tuple[str, np.ndarray]:
        with self._lock:
            if self._unpacked is None:
                bundle, batch_size, protocol = pickle.loads(self._parcel)
                self._unpacked = Network(bundle, batch_size=batch_size), protocol
            network, protocol = self._unpacked
            return key, protocol.play(network, sample, game)


def _pack(content: object, network: Network, protocol: Protocol) -> bytes:
    """The user's own classes travel with the model, since workers cannot import their files."""
    cloudpickle = import_extra("cloudpickle", extra="cluster", purpose="Running on a cluster")
    parts = [
        network.bundle.model,
        protocol.score,
        *(network.module.modules() if network.module else ()),
    ]
    names = {getattr(part, "__module__", "") for part in parts}
    names -= cloudpickle.list_registry_pickle_by_value()
    own = [sys.modules[name] for name in names if _is_users(name)]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(content))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ConceptLensError(
            f"The model cannot be sent to the workers ({error}). Run it without a cluster."
        ) from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return bool(file) and not file.startswith(installed) and not module.startswith("conceptlens.")
