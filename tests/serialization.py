"""Round trips of a state through each checkpoint library."""

import equinox as eqx
import orbax.checkpoint as ocp
from flax import serialization


def round_trip_orbax(state, like, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "state", like)


def round_trip_flax(state, like, directory):
    return serialization.from_bytes(like, serialization.to_bytes(state))


def round_trip_equinox(state, like, directory):
    eqx.tree_serialise_leaves(directory / "state.eqx", state)
    return eqx.tree_deserialise_leaves(directory / "state.eqx", like)
