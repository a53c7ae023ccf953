"""Raises if an optax transformation on the call stack would change an update that must be final.

A rounded update is biased once it is scaled or added to, and an average of the weights needs the update
that is applied. A transformation cannot see its neighbors through optax's interface, so this module reads
the local variables of optax's `update` functions. It is the package's only use of optax's internals, and
tests/test_enclosing.py pins it.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType

import jax
import optax

from adam_optax._src import dataflow, tree
from adam_optax._src.dataflow import Dependence
from adam_optax._src.numerics import casting
from adam_optax._src.tree import Params, Path, Tree
from adam_optax.rounding import RoundToParamsState

_CHAIN_CODE = optax.chain(optax.identity()).update.__code__  # pyright: ignore[reportAttributeAccessIssue]
_NAMED_CHAIN_CODE = optax.named_chain(("", optax.identity())).update.__code__  # pyright: ignore[reportAttributeAccessIssue]
# The modules whose wrappers return the wrapped transformation's updates, or zeros.
_TRANSPARENT_MODULES = {
    wrapper.__module__
    for wrapper in (
        optax.apply_if_finite,
        optax.inject_hyperparams,
        optax.masked,
        optax.MultiSteps,
        optax.partition,
        optax.with_extra_args_support,
    )
}


def check_rounding_is_final(params: Params) -> None:
    """Call this before rounding the updates of the 16-bit leaves of `params`."""
    for frame in _get_update_frames():
        if any(isinstance(state, RoundToParamsState) for *_, state in _get_other_steps(frame, False)):
            return  # that rounds again, and checks what follows it
        if (module := frame.f_globals["__name__"]) in _TRANSPARENT_MODULES:
            culprit = _find_change(frame, params, casting.is_half_array)
        else:
            # `optax.flatten` has replaced its `params` by one array, in their promoted dtype.
            names = ("params", "updates") if module == optax.flatten.__module__ else ("params",)
            is_half = any(map(casting.is_half_array, jax.tree.leaves([frame.f_locals.get(x) for x in names])))
            culprit = f"optax's {frame.f_code.co_qualname.partition('.')[0]} ({module})" if is_half else None
        if culprit:
            raise ValueError(
                f"The weights have 16 bits, and {culprit} changes their updates after rounding, which "
                "loses or magnifies small ones. Make adam_optax.chain(...) the outermost transformation: in "
                'place of optax.chain, or around any other. To round as optax does, pass rounding="nearest".'
            )


def check_updates_are_final(params: Params) -> None:
    """Call this before adding the updates to `params`."""
    for frame in _get_update_frames():
        if culprit := _find_change(frame, params, tree.is_array):
            raise ValueError(
                f"average_weights must see the final updates, but {culprit} changes them afterwards. Make it "
                "the last transformation of the outermost chain."
            )


def check_chain_counts_steps(grads: Params) -> None:
    """Call this before accumulating `grads`."""
    for frame in _get_update_frames():
        if culprit := _find_change(frame, grads, tree.is_array, include_earlier=True):
            raise ValueError(
                f"accumulate is given inside optax.chain, so {culprit} would run for each micro-batch, "
                "not each step. Use adam_optax.chain instead, where the option governs the whole chain."
            )


def _get_update_frames() -> Iterator[FrameType]:
    frame = sys._getframe()
    # `_find_change` traces transformations that may call this module again.
    while (frame := frame.f_back) and frame.f_code is not _find_change.__code__:
        is_optax = frame.f_globals.get("__name__", "").startswith("optax.")
        if is_optax and frame.f_code.co_name in ("update", "update_fn"):
            yield frame


def _get_other_steps(frame: FrameType, include_earlier: bool) -> list[tuple[Tree, Callable[..., Tree], Tree]]:
    """The key, the update function and the state of each transformation that a chain has yet to run."""
    variables = frame.f_locals
    if frame.f_code is _CHAIN_CODE:
        steps = list(zip(range(len(variables["state"])), variables["update_fns"], variables["state"]))
    elif frame.f_code is _NAMED_CHAIN_CODE:
        steps = [(name, tx.update, variables["state"][name]) for name, tx in variables["transforms"]]
    else:
        return []
    position = len(variables["new_state"])
    return steps[: position if include_earlier else 0] + steps[position + 1 :]


def _find_change(
    frame: FrameType, own_tree: Params, is_affected: Callable[[Tree], bool], include_earlier: bool = False
) -> str | None:
    """Describes the first later transformation of a chain that changes the update of an affected leaf."""
    if not (steps := _get_other_steps(frame, include_earlier)):
        return None
    own_paths = {path for path, leaf in tree.flatten_by_bare_path(own_tree).items() if is_affected(leaf)}
    if not own_paths:
        return None
    updates, params, extra_args = (frame.f_locals[name] for name in ("updates", "params", "extra_args"))
    if params is not None:  # an update is dense even if its gradient is not
        grads, treedef = tree.flatten_gradients(updates)
        updates = treedef.unflatten(tree.align_params(treedef, params, (grad is not None for grad in grads)))
    paths: list[Path] = list(tree.flatten_by_bare_path(updates))
    # If a wrapper in between has changed the paths, any leaf may be one of ours.
    is_own = [path in own_paths or own_paths.isdisjoint(paths) for path in paths]
    for key, update, state in steps:
        try:
            jaxpr = jax.make_jaxpr(lambda x, f=update, s=state: f(x, s, params, **extra_args)[0])(updates)
        except jax.errors.JAXTypeError:  # it branches on the updates
            return f"transformation {key!r} of a chain"
        outputs = dataflow.propagate(jaxpr, [Dependence.COPY if own else Dependence.NONE for own in is_own])
        if any(own and output == Dependence.COMPUTED for own, output in zip(is_own, outputs)):
            return f"transformation {key!r} of a chain"
    return None
