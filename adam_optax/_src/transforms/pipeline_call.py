"""One call of a pipeline under control options: the decision, and the pipeline if that calls for a step."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.core import Tracer
from jax.typing import DTypeLike

from adam_optax._src import hyperparams, rows, sharding, tree
from adam_optax._src.backends import xla_cpu
from adam_optax._src.control.decision import ControlParams, Decision, Specs, decide_step, find_present_leaves
from adam_optax._src.hyperparams import GradientStructure
from adam_optax._src.numerics import casting
from adam_optax._src.rows import Rows
from adam_optax._src.transforms.clip import scale_gradients
from adam_optax._src.tree import Params, Prefix, PyTreeDef, State, Tree
from adam_optax.layout import ControlState

type RunPipeline = Callable[[Params, Array | None], tuple[Params, State]]


def get_trained_weights(params: Params) -> Params:
    """`optax.lookahead` has two sets of weights and of updates. The gradients belong to the fast ones."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


class PipelineCall(NamedTuple):
    """The lists have one item for each leaf of `treedef`."""

    treedef: PyTreeDef
    grads: list[Tree]
    weights: list[Tree]
    is_lookahead: bool
    decision: Decision
    step_grads: list[Tree]  # `grads`, or their mean with accumulation

    @classmethod
    def from_gradients(
        cls,
        control_params: ControlParams,
        grad_specs: Prefix,
        control: ControlState,
        grads: Params,
        params: Params,
    ) -> Self:
        (flat_grads, treedef), trained = tree.flatten_gradients(grads), get_trained_weights(params)
        structure = GradientStructure(treedef, find_present_leaves(treedef, flat_grads, trained, control))
        weights = tree.align_params(treedef, trained, structure.is_present)
        _validate_gradients(treedef, flat_grads, weights, control)
        specs = hyperparams.match_grad_specs(grad_specs, structure)
        decision = _decide(
            structure, specs, control_params, control._replace(inner_state=None), flat_grads, weights
        )
        step_grads = [decision.grads.get(index, grad) for index, grad in enumerate(flat_grads)]
        return cls(treedef, flat_grads, weights, trained is not params, decision, step_grads)

    def run(
        self, run_pipeline: RunPipeline, state: State, should_update: Array | None
    ) -> tuple[Params, ControlState]:
        """The updates, and the new control state around the pipeline's."""
        control = self.decision.state

        def take_step(should_update: Array | None = None) -> tuple[Params, State]:
            scales = self.decision.grad_scales
            grads = scale_gradients(self.step_grads, scales) if scales else self.step_grads
            updates, new_state = run_pipeline(self.treedef.unflatten(grads), should_update)
            if self.is_lookahead:
                return optax.LookaheadParams(*map(self._finish_updates, updates)), new_state
            return self._finish_updates(updates), new_state

        if should_update is None:
            updates, new_state = take_step()
        elif control.mini_step is None:
            # Skips are rare, so selects cost less than a branch, whose updates would need a temporary.
            updates, new_state = take_step(should_update)
            updates = _zero_unless(should_update, updates)
        elif isinstance(should_update, Tracer):
            updates, new_state, means = _run_in_branch(
                should_update, take_step, state, self.treedef, control.acc_grads
            )
            control = control._replace(acc_grads=means)
        else:
            updates, new_state = take_step() if should_update else (self._make_zero_updates(), state)
        return updates, control._replace(inner_state=new_state)

    def _get_update_dtype(self, index: int, default: DTypeLike) -> DTypeLike:
        """The dtype that the original gradient calls for, which scaling and accumulation may have changed."""
        grad = self.grads[index]
        arrays = [
            x for x in (grad.values if isinstance(grad, Rows) else grad, self.weights[index]) if x is not None
        ]
        is_trained = arrays and all(jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in arrays)
        return casting.promote_dtypes(*arrays) if is_trained else default

    def _finish_updates(self, updates: Params) -> Params:
        def finish(index: int, update: Tree) -> Tree:
            if not isinstance(update, Array):
                return update
            update = update.astype(self._get_update_dtype(index, update.dtype))
            has_gradient = self.decision.has_gradient.get(index)
            return update if has_gradient is None else _zero_unless(has_gradient, update)

        return self.treedef.unflatten(
            itertools.starmap(finish, enumerate(self.treedef.flatten_up_to(updates)))
        )

    def _make_zero_updates(self) -> Params:
        def make_zeros(index: int) -> Array | None:
            like = self.step_grads[index] if self.weights[index] is None else self.weights[index]
            if like is None:
                return None
            return sharding.zeros_like(like, self._get_update_dtype(index, jnp.result_type(like)))

        zeros = self.treedef.unflatten(map(make_zeros, range(len(self.grads))))
        return optax.LookaheadParams(zeros, zeros) if self.is_lookahead else zeros


def _validate_gradients(
    treedef: PyTreeDef, grads: list[Tree], weights: list[Tree], control: ControlState
) -> None:
    means = tree.align(treedef, control.acc_grads, "the accumulator")
    for index, (grad, mean) in enumerate(zip(grads, means)):
        path = tree.LeafPath(treedef, index)
        if isinstance(grad, Rows):
            if weights[index] is None:
                raise ValueError(f"At {path}, Rows needs the parameter: call update(grads, state, params).")
            rows.validate_indices(path, grad, weights[index])
        elif grad is not None and control.mini_step is not None:
            tree.check_same_shape(path, "gradient", grad, "accumulator", mean)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decide(
    structure: GradientStructure,
    specs: Specs,
    params: ControlParams,
    control: ControlState,
    grads: list[Tree],
    weights: list[Tree],
) -> Decision:
    """The decision has gradients only if they are means."""

    def is_trained(index: int) -> bool:
        arrays = (x for x in (grads[index], weights[index]) if isinstance(x, Array))
        return structure.is_present[index] and all(map(casting.is_inexact, arrays))

    trained = {
        index: rows.coalesce(grad, weights[index]) for index, grad in enumerate(grads) if is_trained(index)
    }
    decision = decide_step(Decision(control, trained), params, structure.treedef, specs)
    return decision._replace(grads={}) if control.mini_step is None else decision


@jax.jit
def _zero_unless(condition: Array, updates: Params) -> Params:
    """−0 changes no weight. XLA fuses this select into the caller's sum, and then does not read `updates`."""
    return jax.tree.map(lambda x: xla_cpu.select(condition, x, jnp.full((), -0.0).astype(x.dtype)), updates)


def _run_in_branch(
    should_update: Array,
    run_pipeline: Callable[[], tuple[Params, State]],
    state: State,
    treedef: PyTreeDef,
    acc_grads: Params,
) -> tuple[Params, State, Params]:
    """The updates, the pipeline's state and the accumulator.

    A branch that takes no step would have to write zeros for all the updates. Instead, the one that does
    writes them into the accumulator, whose contents are no longer needed.
    """
    run_pipeline = jax.jit(run_pipeline)
    abstract_updates, update_treedef = tree.flatten_gradients(run_pipeline.eval_shape()[0])
    means = tree.align(treedef, acc_grads, "the accumulator")
    pairs = zip(means, abstract_updates) if update_treedef == treedef else ()
    reused = {index for index, (mean, update) in enumerate(pairs) if _can_hold(mean, update)}

    def take_step() -> tuple[list[Tree], State]:
        updates, new_state = run_pipeline()
        leaves = update_treedef.flatten_up_to(updates)
        buffers = [casting.upcast(x, means[i].dtype) if i in reused else x for i, x in enumerate(leaves)]
        return buffers, new_state

    def skip_step() -> tuple[list[Tree], State]:
        buffers = [
            means[i] if i in reused else None if x is None else _make_zeros(x)
            for i, x in enumerate(abstract_updates)
        ]
        return buffers, state

    buffers, new_state = lax.cond(should_update, take_step, skip_step)
    updates = [x if like is None else x.astype(like.dtype) for x, like in zip(buffers, abstract_updates)]
    new_means = [buffers[index] if index in reused else mean for index, mean in enumerate(means)]
    return (
        _zero_unless(should_update, update_treedef.unflatten(updates)),
        new_state,
        tree.unflatten_like(treedef, new_means, acc_grads),
    )


def _can_hold(mean: Tree, update: jax.ShapeDtypeStruct | None) -> bool:
    if not isinstance(mean, Array) or update is None:
        return False
    mean_type, update_type = jax.typeof(mean), jax.typeof(update)
    has_same_layout = (
        mean_type.shape == update_type.shape and mean_type.sharding.spec == update_type.sharding.spec
    )
    return has_same_layout and casting.promote_dtypes(mean.dtype, update.dtype) == mean.dtype


def _make_zeros(like: jax.ShapeDtypeStruct) -> Array:
    zeros = jnp.zeros(like.shape, like.dtype, out_sharding=sharding.get_explicit_sharding(like))
    return lax.pcast(zeros, tuple(sharding.get_varying_axes(like)), to="varying")
