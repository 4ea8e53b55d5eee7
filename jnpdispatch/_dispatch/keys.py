"""Static arguments as keys of a cache."""

import enum
import hashlib

import jax
import numpy

_VALUES = (
    bool,
    int,
    str,
    type(None),
    type(...),
    type(NotImplemented),
    type,
    numpy.dtype,
    enum.Enum,
    jax.sharding.Sharding,
)


class NotStatic(TypeError):
    """A value, such as a function, whose effect may change while it stays equal."""


def freeze(value: object) -> tuple[object, ...]:
    if type(value) is list or isinstance(value, tuple):
        return type(value), *map(freeze, value)
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, float | complex | numpy.generic):
        return type(value), repr(value)  # tells -0.0 from 0.0, and makes NaN equal itself
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        if numpy.ndarray not in map(type, bounds):  # a copy of the call would share those
            return slice, *map(freeze, bounds)
    elif type(value) is numpy.ndarray and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    raise NotStatic
