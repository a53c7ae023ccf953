"""A pytest plugin that runs optax's own tests with our Adam in place of theirs."""

import functools
import inspect
import re

import jax
import optax
import pytest
from optax._src import alias, transform

import adam_optax

# Ours, and the optimizers that optax builds on them.
TOUCHES_ADAM = re.compile(
    r"(?<![a-z])(?<!dadapt_)(?<!momo_)(?<!free_)(n?adamw?|amsgrad|lamb|muon|galore)(?![a-z])"
)

# These demand that float16 raise, or that betas of 16 bits be accepted.
DELIBERATE = re.compile(r"test_eps(_root)?_underflow_raises_(adam|amsgrad)$|test_hyperparam_dtypes_bf16hyp")

# These compare Adam with optax's scale_by_rms to 1e-6, and in float32 its 1 - b2**t is off by 1.3e-5.
NEEDS_FLOAT64 = ("test_rms_match_adam", "test_schedule_free_adamw")


def pytest_configure():
    """Not at import: collecting doctests imports this file, and our own tests need the real optax."""
    ours = {name: getattr(adam_optax, name) for name in ("adam", "adamw", "nadam", "nadamw", "amsgrad")}
    for name in ("scale_by_adam", "scale_by_amsgrad"):
        # optax's own chains round to nearest, which these transformations must be given explicitly.
        ours[name] = functools.partial(getattr(adam_optax, name), rounding="nearest")
        ours[name].__name__ = name  # not `wraps`: `inject_hyperparams` would miss the option
    for module in (optax, alias, transform):
        for name, optimizer in ours.items():
            if hasattr(module, name):
                setattr(module, name, optimizer)


def touches_adam(item):
    """By its name, its parameters or, unless those choose the optimizer, its source."""
    test = getattr(item.cls, item.name)
    if getattr(test, "__unittest_skip__", False):  # optax skips it, and it may have no source
        return False
    parameters = getattr(item.cls, "_test_params_reprs", {}).get(item.name, "")
    source = "" if "opt_name" in parameters else inspect.getsource(test)
    return TOUCHES_ADAM.search(item.name + parameters + source)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.name not in NEEDS_FLOAT64:
        return (yield)
    with jax.enable_x64(True):
        return (yield)


def pytest_collection_modifyitems(items):
    items[:] = filter(touches_adam, items)
    for item in items:
        if DELIBERATE.search(item.name):
            item.add_marker(pytest.mark.xfail(strict=True))
