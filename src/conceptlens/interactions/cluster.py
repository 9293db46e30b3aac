"""Running a model's jobs on Dask distributed."""

import io
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.interactions.cache.code import is_own
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")

# So that a worker has its next job at hand, while few inputs wait in memory. A judgement.
_QUEUED_FOR_A_THREAD = 3
# A running scheduler answers at once, so a wrong address need not keep the user waiting.
_SECONDS_TO_CONNECT = 10
# Workers may have been started with the call, and take a while to import PyTorch.
_SECONDS_FOR_A_WORKER = 60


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
        own = distributed.Client(client, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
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
        client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
    except TimeoutError as error:
        raise ConceptLensError(
            "The cluster has no worker. Start one with `dask worker`."
        ) from error
    # A task, not scattered data: a worker fetches it once, and it outlives any worker's death.
    pickled = _pack((network.bundle, network.given_batch_size, work), network, score)
    model = client.submit(_RemoteModel, pickled, pure=False)
    waiting = itertools.chain([first], jobs)
    running = distributed.as_completed(loop=client.loop)

    def fill() -> None:
        room = _QUEUED_FOR_A_THREAD * max(sum(client.nthreads().values()), 1) - running.count()
        for job in itertools.islice(waiting, max(room, 0)):
            running.add(client.submit(_RemoteModel.run, model, _pack_job(job, network), pure=False))

    try:
        fill()
        for future in running:
            yield future.result()
            fill()
    except distributed.KilledWorker as error:
        client.cancel(model)  # With it go the other games, which would kill more workers.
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


class _RemoteModel:
    """A model on a worker, unpacked on first use. Its games run one at a time."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._lock = threading.Lock()
        self._unpacked: tuple[Network, Callable[[Network, Any], Any]] | None = None

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _RemoteModel, (self._pickled,)

    def run(self, job: bytes) -> Any:
        with self._lock:
            if self._unpacked is None:
                bundle, batch_size, work = pickle.loads(self._pickled)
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

    packed = io.BytesIO()
    Pickler(packed).dump(job)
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
    own = [sys.modules[name] for name in names if name in sys.modules and is_own(name)]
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
