"""Making an object on a thread that will also free it.

SciPy notes SuperLU's allocations for each thread, and leaks factors that another thread frees. A
program's callbacks run on any thread, and so does the garbage collector.
"""

import atexit
import concurrent.futures
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
Tasks = queue.SimpleQueue[Callable[[], object]]  # whose put is safe in a finaliser
_idle: list[Tasks] = []
_freeing: dict[int, Callable[[], object]] = {}  # for each living object, what frees it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _free_everything() -> None:
    """A thread that ends with factors alive makes SciPy raise, and Python exit with status 120."""
    for free in _freeing.copy().values():
        free()
    for tasks in _idle.copy():
        drained = threading.Event()
        tasks.put(drained.set)
        drained.wait()


def _serve(tasks: Tasks) -> None:
    while True:
        tasks.get()()


def _idle_thread() -> Tasks:
    try:
        return _idle.pop()
    except IndexError:
        tasks = Tasks()
    threading.Thread(target=_serve, args=[tasks], name="jnpdispatch SuperLU", daemon=True).start()
    return tasks


def make_for(owner: object, make: Callable[[], T]) -> list[T]:
    """``[make()]``, emptied when ``owner`` is deleted. Keep no other reference to the item."""
    tasks, made = _idle_thread(), list[T]()
    done = concurrent.futures.Future[None]()

    def run() -> None:
        try:
            made.append(make())
        except BaseException as error:  # the caller raises it
            finish = functools.partial(done.set_exception, error)
        else:
            finish = functools.partial(done.set_result, None)
        _idle.append(tasks)
        finish()

    def free() -> None:
        _freeing.pop(id(made), None)
        tasks.put(made.clear)

    tasks.put(run)
    _freeing[id(made)] = free
    weakref.finalize(owner, free).atexit = False  # type: ignore[misc]
    done.result()
    return made
