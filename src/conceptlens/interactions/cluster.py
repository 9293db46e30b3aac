"""Running a model's jobs on Dask distributed."""

import io
import itertools
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")

_QUEUED_FOR_A_THREAD = 3


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """The user's client, or one to the scheduler at their address for the length of the work."""
    if not isinstance(client, str):
        if client is not None and not hasattr(client, "wait_for_workers"):
            raise ConceptLensError(
                f"client is a {type(client).__name__}. Give a distributed.Client, or the address "
                "of a scheduler."
            )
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


def on_cluster(
    client: Any,
    network: Network,
    work: Callable[[Network, _Job], _Done],
    jobs: Iterator[_Job],
    *,
    score: Score | None,
) -> Iterator[_Done]:
    """Yield ``work(network, job)`` as each finishes. Only a few jobs are in flight at a time.

    Args:
        score: the one that ``work`` holds, whose code may have to travel with it.
    """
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
    parcel = _pack((network.bundle, network.given_batch_size, work), network, score)
    player = client.submit(_Player, parcel, pure=False)
    waiting, running = itertools.chain([first], jobs), distributed.as_completed(loop=client.loop)

    def fill() -> None:
        room = _QUEUED_FOR_A_THREAD * max(sum(client.nthreads().values()), 1) - running.count()
        for job in itertools.islice(waiting, max(room, 0)):
            running.add(client.submit(_Player.play, player, _pack_job(job, network), pure=False))

    try:
        fill()
        for future in running:
            yield future.result()
            fill()
    except distributed.KilledWorker as error:
        client.cancel(player)  # With it go the other games, which would kill more workers.
        raise ConceptLensError(
            "One job killed every worker that ran it, perhaps because memory ran out. Give a "
            "smaller batch_size (--batch-size), or give the workers more memory. Their logs have "
            "the cause."
        ) from error
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise ConceptLensError(
            "The cluster disconnected or cancelled a job. Run it again: with cache= (--cache) "
            "it resumes where it stopped."
        ) from error


class _Player:
    """A model on a worker, unpacked on first use. Its games run one at a time."""

    def __init__(self, parcel: bytes) -> None:
        self._parcel, self._lock = parcel, threading.Lock()
        self._unpacked: tuple[Network, Callable[[Network, Any], Any]] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Player, (self._parcel,)

    def play(self, job: bytes) -> Any:
        with self._lock:
            if self._unpacked is None:
                bundle, batch_size, work = pickle.loads(self._parcel)
                self._unpacked = Network(bundle, batch_size=batch_size), work
            network, work = self._unpacked

            class Unpickler(pickle.Unpickler):
                def persistent_load(self, place: int) -> object:
                    return _on_every_worker(network)[place]

            return work(network, Unpickler(io.BytesIO(job)).load())


def _on_every_worker(network: Network) -> list[object]:
    return [each for each in (network.bundle, network.bundle.tokenizer) if each is not None]


def _pack_job(job: object, network: Network) -> bytes:
    """A masker refers to the model, which must not travel again with each job."""
    cloudpickle = import_extra("cloudpickle", extra="cluster", purpose="Running on a cluster")
    places = {id(each): place for place, each in enumerate(_on_every_worker(network))}

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
        def persistent_id(self, part: object) -> int | None:
            return places.get(id(part))

    Pickler(packed := io.BytesIO()).dump(job)
    return packed.getvalue()


def _pack(content: object, network: Network, score: Score | None) -> bytes:
    """The user's own classes travel with the model, since workers cannot import their files."""
    cloudpickle = import_extra("cloudpickle", extra="cluster", purpose="Running on a cluster")
    parts = [
        network.bundle.model,
        score,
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
