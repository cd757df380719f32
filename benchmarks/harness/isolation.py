"""Work in child processes. A kernel that faults or hangs takes its process's CUDA with it, and must not end a run."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# A child is a fork of a server that has imported PyTorch and has not touched CUDA, so it starts at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])

_parent: Connection | None = None


class Crash(Exception):
    def __init__(self, reason: str, suspect: str) -> None:
        super().__init__(reason)
        self.suspect = suspect


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def suspect(name: str) -> None:
    """Name what is to blame for a crash from here on."""
    if _parent:
        _parent.send(("suspect", name))


def _serve(parent: Connection) -> None:
    global _parent
    _parent = parent
    while True:
        task = parent.recv()
        try:
            parent.send(("result", task()))
        except Exception as error:
            traceback.print_exc()
            parent.send(("error", first_line(error)))


class Worker:
    """One child process, replaced after each crash. A task may be silent for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.child: tuple[Any, Connection] | None = None

    def run(self, task: Callable[[], T]) -> T:
        """The task is pickled. Raises Crash."""
        if not self.child:
            ours, theirs = _CONTEXT.Pipe()
            self.child = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True), ours
            self.child[0].start()
            theirs.close()
        connection = self.child[1]
        name = ""
        try:
            connection.send(task)
            while connection.poll(self.patience):
                kind, contents = connection.recv()
                if kind == "result":
                    result: T = contents
                    return result
                if kind == "error":
                    break
                name = contents
            else:
                contents = f"no answer in {self.patience:g} s"
        except (EOFError, OSError):
            contents = "the process died"
        self.close()
        raise Crash(contents, name)

    def close(self) -> None:
        if child := self.child:
            self.child = None
            child[0].kill()
            child[0].join()


@contextmanager
def in_parallel(tasks: Iterable[Callable[[Worker], T]], jobs: int, patience: float) -> Iterator[list[Future[T]]]:
    """Each task is lent one of `jobs` workers. What is unfinished at the end of the block is dropped."""
    idle: SimpleQueue[Worker] = SimpleQueue()

    def with_worker(task: Callable[[Worker], T]) -> T:
        worker = idle.get()
        try:
            return task(worker)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for worker in (Worker(patience) for _ in range(jobs)):
            stack.callback(worker.close)
            idle.put(worker)
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        yield [threads.submit(with_worker, task) for task in tasks]
