"""Which of the things registered with Numba can change a kernel's code."""

from typing import Any, NamedTuple

from numba.cuda import types

from .._upstream.ingredients import CALLABLES
from .._upstream.registrations import Registration, Sieve
from . import origins


class Extension(NamedTuple):
    """A registration that no version in the key stands for."""

    # It applies only to kernels that reach this function or class. With None, it is about one that every kernel
    # may reach inside Numba, such as `operator.add` or the type of arrays.
    subject: Any
    registration: Registration


def _as_extension(registration: Registration) -> Extension | None:
    subjects = [type(each) if isinstance(each, types.Type) else each for each in registration.subjects]
    for subject in subjects:
        if not origins.is_pinned(subject) or _made_on_request(subject):
            return Extension(subject, registration)
    if origins.is_pinned(registration.authored):
        return None
    return Extension(next((each for each in subjects if isinstance(each, CALLABLES)), None), registration)


def _made_on_request(subject: Any) -> bool:
    """Whether this package made `subject` at run time, perhaps from a user's values."""
    return origins.module_name(subject).startswith(origins.OWN_PACKAGE) and origins.public_name(subject) is None


EXTENSIONS = Sieve(_as_extension)
