"""Optimizer state that stays in host memory between steps."""

import jax
import numpy as np
import optax

from adam_optax._src import sharding, tree
from adam_optax._src.backends.donation import match_donations
from adam_optax._src.base import StepContext, Transformation, TransformConfig, run_step
from adam_optax._src.tree import Params, State


def offload_state(tx: optax.GradientTransformation) -> Transformation:
    """`tx` with the arrays of its state in host memory, from where each step fetches them.

    Scalars stay on the device. The state keeps its structure, so checkpoints open with and without
    this wrapper. Make it the outermost wrapper, so that each array is transferred once, as it is stored.

    >>> import adam_optax, jax, jax.numpy as jnp
    >>> state = offload_state(adam_optax.adam(0.1)).init(jnp.ones(3))
    >>> jax.typeof(state[0].mu).memory_space.name
    'Host'

    Args:
        tx: Any optax transformation.
    """
    return OffloadState(tx).build()


def _to_host(state: State) -> State:
    leaves, treedef = jax.tree.flatten(state)
    indices = [index for index, leaf in enumerate(leaves) if np.ndim(leaf)]
    for index in indices:
        leaves[index] = jax.device_put(leaves[index], jax.memory.Space.Host)
    for index in indices[:1]:
        leaves[index] = match_donations(leaves[index])
    return treedef.unflatten(leaves)


class OffloadState(TransformConfig):
    """See `offload_state`."""

    tx: optax.GradientTransformation

    def init(self, params: Params) -> State:
        # Compiled, so that the whole state is never on the device.
        return sharding.call_compiled(
            lambda params: _to_host(self.tx.init(params)), tree.read_references(params)
        )

    def step(
        self, updates: Params, state: State, params: Params, context: StepContext
    ) -> tuple[Params, State]:
        fetched = jax.tree.map(sharding.to_device, state)
        updates, state = run_step(self.tx, updates, fetched, params, context)
        return updates, _to_host(state)
