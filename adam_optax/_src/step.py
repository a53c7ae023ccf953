"""One Adam step over the whole tree, as a single compiled function."""

import functools

import jax
import optax
from jax import Array

from adam_optax._src import kernel
from adam_optax._src.control.decision import ControlParams, Decision, decide_step
from adam_optax._src.fields import AdamFields, from_control_state, to_control_state
from adam_optax._src.hyperparams import RateValues
from adam_optax._src.leaves import FlatTree, StaticStepConfig
from adam_optax._src.scalars import Hyperparams, begin_step
from adam_optax._src.tree import Params, State, Tree


@functools.partial(jax.jit, static_argnums=0)
def take_step(
    config: StaticStepConfig,
    hyperparams: Hyperparams,
    rates: tuple[RateValues, RateValues],
    control_params: ControlParams | None,
    should_update: Array | None,
    grads: list[Tree],
    params: list[Array | None],
    state: State,
    schedule_states: State,
) -> tuple[Params, State, State]:
    """The updates, Adam's new state and the new states of its schedules.

    `control_params` is `None` without control options. `should_update` is the decision of an enclosing
    transformation, if one has made it.
    """
    # Flatten.
    control = to_control_state(state)
    fields = AdamFields.from_state(control.inner_state)
    flat = FlatTree.from_trees(config, fields, grads, params, rates)

    # Decide whether to step, and on which gradient.
    initial = Decision(control, flat.align_gradients(grads), should_update)
    decision = (
        initial
        if control_params is None
        else decide_step(initial, control_params, config.structure.treedef, config.grad_specs)
    )

    # Update the leaves.
    old_counters = fields._replace(per_param={})
    step_scalars, next_counters = begin_step(old_counters, config.flags, hyperparams)
    scalars = step_scalars._replace(should_update=decision.should_update, grad_scales=decision.grad_scales)
    leaves = flat.prepare_leaves(decision.grads, decision.has_gradient)
    states, updates = kernel.update_leaves(scalars, leaves)

    # Unflatten.
    counters = scalars.select(next_counters, old_counters)
    new_fields = counters._replace(per_param=flat.unflatten_states(scalars, decision.grads, states))
    return (
        flat.unflatten_updates(decision.grads, updates),
        from_control_state(decision.state._replace(inner_state=new_fields.to_state())),
        scalars.select(jax.tree.map(optax.safe_increment, schedule_states), schedule_states),
    )
