"""Runs searches side by side, one thread each: small networks gain little from splitting single passes."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

type Work[T] = Callable[[], Generator[float, None, T]]
"""Yields the share of it that is done, and returns its result."""

_MOST_WORKERS = 8
"""More would mostly wait for the interpreter's lock."""


def in_order[T](works: Sequence[Work[T]], on_cpu: bool, report: Callable[[float], None]) -> Iterator[T]:
    """Yield each work's result. `report` gets the number of works done so far, fractions included."""
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS) if on_cpu else 1
    abandoned, lock, done = threading.Event(), threading.Lock(), 0.0

    def advance(share: float) -> None:
        nonlocal done
        with lock:
            done += share
            report(done)

    def run(work: Work[T]) -> T:
        # One thread per search also keeps results the same on any number of cores.
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        steps, reached = work(), 0.0
        while not abandoned.is_set():
            try:
                share = next(steps)
            except StopIteration as end:
                advance(1 - reached)
                return end.value
            advance(share - reached)
            reached = share
        raise InterruptedError

    pool = ThreadPoolExecutor(workers)
    try:
        running: deque[Future[T]] = deque()
        for work in works:
            running.append(pool.submit(run, work))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
