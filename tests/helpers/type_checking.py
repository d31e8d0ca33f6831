"""A pytest plugin that checks the annotations of the source's tensor functions at run time, axes included.

A mismatch is an `AnnotationWarning`, so that one run lists them all. `make test` turns it into an error, and
`JAXTYPING_DISABLE=1` switches the checks off.

PYTEST_DONT_REWRITE: the `-W` option imports this module before pytest could rewrite its assertions.
"""

import functools
import inspect
import re
import warnings

import jaxtyping
from jaxtyping import install_import_hook, jaxtyped
from typeguard import ForwardRefPolicy, TypeCheckError, check_type

from tests.helpers.paths import ROOT

PACKAGES = ("core", "plugins", "contracts")
NUMBA_PATTERN = re.compile(r"^\s*((from|import) (numba|llvmlite)\b|@\w*(kernel|inlined)\b)", re.MULTILINE)


class AnnotationWarning(UserWarning):
    """An argument or a result does not match its annotation."""


def pytest_load_initial_conftests():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if path.stem != "__init__")
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in paths
        # Numba cannot compile a wrapped function.
        if not NUMBA_PATTERN.search(path.read_text(encoding="utf-8"))
    ]
    # The hook decorates every definition with `jaxtyping.jaxtyped`.
    jaxtyping.jaxtyped = apply_jaxtyped_selectively
    install_import_hook(modules, f"{__name__}.check_annotations")


def apply_jaxtyped_selectively(*args, **kwargs):
    """Replace the decorator form of `jaxtyped`. Its other forms, such as `jaxtyped("context")`, are unchanged."""
    return jaxtyped(*args, **kwargs) if args else functools.partial(wrap_if_array_annotated, **kwargs)


def wrap_if_array_annotated(definition, typechecker):
    """Apply `jaxtyped` to top-level functions and methods with axes. Wrapping all makes tests five times slower."""
    if not inspect.isfunction(definition) or "<locals>" in definition.__qualname__:
        return definition
    # attrs cannot rebind the `super()` of a wrapped method.
    if "__class__" in definition.__code__.co_freevars or "jaxtyping." not in str(definition.__annotations__):
        return definition
    return jaxtyped(definition, typechecker=typechecker)


def check_annotations(function):
    """Act as jaxtyping's type checker. `typeguard.typechecked` cannot, because `function` has no source code.

    jaxtyping calls one generated function before the real call, and one with a return annotation after it. Only
    the second is checked, so that a function that rejects its arguments raises its own error.
    """
    signature = inspect.signature(function)
    if signature.return_annotation is signature.empty:
        return function

    @functools.wraps(function)
    def call_checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            items = value.values() if parameter.kind is parameter.VAR_KEYWORD else [value]
            for item in value if parameter.kind is parameter.VAR_POSITIONAL else items:
                check_value(function, name, item, parameter.annotation)
        check_value(function, "return", function(*args, **kwargs), signature.return_annotation)

    return call_checked


def check_value(function, name, value, annotation):
    if annotation is inspect.Signature.empty:
        return
    try:
        check_type(value, annotation, forward_ref_policy=ForwardRefPolicy.IGNORE)
    except TypeCheckError as error:
        # `Self` cannot be resolved outside its method.
        if "Self" not in str(annotation):
            message = f"{function.__module__}.{function.__qualname__}, {name}: {error}"
            warnings.warn(message, AnnotationWarning, stacklevel=1)
