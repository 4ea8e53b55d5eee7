"""Following facts about values through a program, and through the programs that it holds."""

import abc
import functools
from collections.abc import Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .. import _jaxpr
from .._jaxpr import Equation, Program

Fact = TypeVar("Fact")
Path = tuple[int, ...]  # the ids of an equation and of those that hold it, outermost first


class Flow(abc.ABC, Generic[Fact]):
    """Runs a program on facts in place of values. A subclass says what each step does to them.

    A loop is run until its facts stop changing, so joining must only ever add to a finite set.
    """

    @abc.abstractmethod
    def of_constant(self, value: Any, aval: Any) -> Fact:
        """The fact about a constant of the program."""

    @abc.abstractmethod
    def of_results(self, path: Path, equation: Equation, operands: list[Fact]) -> Fact:
        """The fact about each result of a step that is no call, branch or loop."""

    @abc.abstractmethod
    def joined(self, *facts: Fact) -> Fact:
        """The fact about a value that may be any of these."""

    def steered(self, fact: Fact, choosers: list[Fact]) -> Fact:
        """The fact about the result of a branch or a loop whose course ``choosers`` decide."""
        return fact

    def run(self, program: Program, operands: Sequence[Fact], path: Path = ()) -> list[Fact]:
        """The facts about a program's results."""
        step = functools.partial(self._step, path)
        return _jaxpr.walk(program, operands, step, self.of_constant)

    def _step(self, outer: Path, equation: Equation, operands: list[Fact]) -> list[Fact]:
        path = (*outer, id(equation))
        match inner := _jaxpr.nested(equation, operands):
            case _jaxpr.Called():
                return self.run(inner.program, operands, path)
            case _jaxpr.Cond():
                by_branch = [self.run(branch, inner.operands, path) for branch in inner.branches]
                results = [self.joined(*each) for each in zip(*by_branch, strict=True)]
                return [self.steered(result, [inner.index]) for result in results]
            case _jaxpr.While():
                carry = self._loop(inner.body, path, inner.fixed, inner.carry, [])
                test = self.run(inner.test, inner.tested + carry, path)
                return [self.steered(result, test) for result in carry]
            case _jaxpr.Scan():
                return self._loop(inner.body, path, inner.fixed, inner.carry, inner.xs)
            case _jaxpr.LinearSolve():
                for name, program in inner.programs.items():
                    self.run(program, inner.fixed[name] + inner.b, path)
        return [self.of_results(path, equation, operands)] * len(equation.outvars)

    def _loop(
        self, body: Program, path: Path, fixed: list[Fact], carry: list[Fact], xs: list[Fact]
    ) -> list[Fact]:
        while True:
            results = self.run(body, fixed + carry + xs, path)
            widened = list(map(self.joined, carry, results))
            if widened == carry:
                return carry + results[len(carry) :]
            carry = widened


class Reach(NamedTuple):
    """Where the data of some of a program's arguments goes."""

    steps: list[Equation]  # those that read it, but for calls, branches and loops
    results: list[bool]  # whether each result of the program is made from it


class _Reaching(Flow[bool]):
    def __init__(self, ends: Collection[str]) -> None:
        self.ends = ends
        self.steps: list[Equation] = []

    def of_constant(self, value: Any, aval: Any) -> bool:
        return False

    def of_results(self, path: Path, equation: Equation, operands: list[bool]) -> bool:
        if any(operands):
            self.steps.append(equation)
        return any(operands) and equation.primitive.name not in self.ends

    def joined(self, *facts: bool) -> bool:
        return any(facts)


def reach(program: Program, followed: Sequence[bool], ends: Collection[str] = ()) -> Reach:
    """Follow the data of the flagged arguments, but not beyond the primitives in ``ends``."""
    flow = _Reaching(ends)
    results = flow.run(program, followed)
    return Reach(flow.steps, results)
