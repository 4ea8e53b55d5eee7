"""Running SciPy's routine beside a program, which computes each product that the routine asks for.

A callback must not call JAX, so the routine waits in a thread while a loop in the program works.
"""

import functools
import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.sparse.linalg.callback import call_host

from ._maps import NO_ADJOINT, Product, Program, on_host

_DONE = -1
_numbers = itertools.count(1)
_sessions: dict[int, "_Session"] = {}


class _Session:
    def __init__(self, work: Callable[[Callable[[int, Any], Any]], Any]) -> None:
        self.requests, self.answers = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        self.result: Any = None
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work: Callable[..., Any]) -> None:
        try:
            self.result = work(self._ask)
        except BaseException as error:  # the program raises it
            self.result = error
        self.requests.put((_DONE, numpy.zeros(0)))

    def _ask(self, product: int, x: Any) -> Any:
        self.requests.put((product, x))
        return self.answers.get()


def _finish(number: Any) -> Any:
    result = _sessions.pop(int(number)).result
    if isinstance(result, BaseException):
        raise result
    return result


def _operators(outlines: dict[str, Any], host_dtype: Any, ask: Callable[..., Any]) -> Any:
    def product(number: int, length: int, exists: bool) -> Product:
        def times(x: Any) -> Any:
            if not exists:
                raise NotImplementedError(NO_ADJOINT)
            return ask(number, x)[:length]

        return times

    return {
        name: on_host(
            product(2 * i, shape[0], True),
            product(2 * i + 1, shape[1], has_adjoint),
            shape,
            dtype,
            host_dtype,
        )
        for i, (name, (shape, dtype, has_adjoint)) in enumerate(outlines.items())
    }


def run(
    routine: Callable[..., Any], like: Any, host_dtype: Any, programs: dict[str, Program], sent: Any
) -> Any:
    """``routine(operators, sent)``. The programs have one dtype."""
    outlines = {name: (x.shape, x.dtype, x.has_adjoint) for name, x in sorted(programs.items())}
    size, (dtype,) = (
        max(max(x.shape) for x in programs.values()),
        {x.dtype for x in programs.values()},
    )
    state = jnp.zeros((), "int32"), jnp.zeros((), "int32"), jnp.zeros(size, dtype)
    state_like = jax.eval_shape(lambda: state)

    def next_request(number: int) -> Any:
        product, x = _sessions[number].requests.get()
        return number, product, numpy.pad(x, (0, size - len(x)))

    def start(sent: Any) -> Any:
        number, sent = next(_numbers) % 2**31, jax.tree.map(numpy.array, sent)
        _sessions[number] = _Session(
            lambda ask: routine(_operators(outlines, host_dtype, ask), sent)
        )
        return next_request(number)

    def answer(number: Any, y: Any) -> Any:
        _sessions[int(number)].answers.put(y.copy())
        return next_request(int(number))

    def product(x: Program, is_adjoint: bool, v: Any) -> Any:
        if is_adjoint and not x.has_adjoint:
            return v
        y = x.adjoint(v[: x.shape[0]]) if is_adjoint else x(v[: x.shape[1]])
        return jnp.pad(y, (0, size - len(y)))

    @jax.custom_batching.sequential_vmap
    def loop(programs: dict[str, Program], sent: Any) -> Any:
        products = [
            functools.partial(product, programs[name], is_adjoint)
            for name in outlines
            for is_adjoint in (False, True)
        ]

        def step(state: Any) -> Any:
            number, which, x = state
            # Outside the loop, XLA could share one start between several runs.
            return lax.cond(
                number == 0,
                lambda: call_host(start, state_like, sent),
                lambda: call_host(answer, state_like, number, lax.switch(which, products, x)),
            )

        first = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state_like)
        return call_host(_finish, like, lax.while_loop(lambda s: s[1] != _DONE, step, first)[0])

    return loop(programs, sent)
