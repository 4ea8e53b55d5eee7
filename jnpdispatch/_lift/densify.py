"""Making a step's operands dense, under the policy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .._catalog import Entry, Family, Output
from .._dispatch import policy, table
from .._dispatch.call import Call
from .._dispatch.definition import Definition
from .._errors import origin
from .._options import options
from ..containers.block import BlockMatrix
from ..extend import namespace as np
from .step import Step, setting

_LIFT = Definition(
    lambda operands: operands, Entry("lift", Family.UNCLASSIFIED, (), Output.OBJECT), "np.lift"
)


def as_call(operands: Sequence[Any]) -> Call:
    """Operands as the policy, and an error message, see them."""
    args = (list(operands),)
    return Call(_LIFT, args, {}, _LIFT.parameters.slots(args, {}))


def densified(step: Step, values: Sequence[Any], ignored: type | tuple[()] = ()) -> list[Any]:
    """With no container left. Values of the ``ignored`` type do not count as dense operands."""

    def peeled(x: Any) -> Any:
        if isinstance(x, BlockMatrix) and any(map(table.is_container, x._present())):
            x = np.block(x)  # which may well be sparse
        while (kind := table.kind_of(type(x))) is not None:
            call = as_call([y for y in values if not isinstance(y, ignored)])
            if kind.materialize is None:
                remedy = kind.remedy or "Pass materialize= to extend.container."
                raise call.error(f"this needs a {type(x).__name__} as a dense array. {remedy}")
            policy.check_policy(call, call.operands, x)
            x = kind.materialize(x)
        return x

    with setting(origin, step):
        return list(map(peeled, values))


@contextlib.contextmanager
def unreported(densify: Any) -> Iterator[None]:
    """For a trial, whose densifying is not the user's concern."""
    with options(densify=densify), setting(policy.witness, lambda _: None):
        yield


class Declined(Exception):
    """A trial of lifting would not keep the structure, or is not safe. Its text says why."""


def _give_up(container: object) -> None:
    step = origin.get()
    where = f"its step {step.name}" if isinstance(step, Step) else "it"
    raise Declined(f"{where} would make a {type(container).__name__} dense")


def keeping_structure() -> contextlib.AbstractContextManager[None]:
    """For a trial, which ends with ``Declined`` before any container is made dense."""
    return setting(policy.witness, _give_up)
