"""An optax transformation that would change a rounded update raises. This pins our use of its internals."""

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import adam_optax as ao
from tests.helpers import BF16, F32, to_float64, train

PARAMS = {"half": jnp.full(4096, 1.5, BF16), "single": jnp.ones(2)}
GRADS = jax.tree.map(lambda p: jnp.ones((100, *p.shape), p.dtype), PARAMS)
IS_HALF, IS_SINGLE = {"half": True, "single": False}, {"half": False, "single": True}
ADAM, SCALE = ao.adam(1e-3), optax.scale(0.6)

CHANGES_UPDATES = {
    "scale": optax.chain(ADAM, SCALE),
    "decay-later": optax.chain(ADAM, optax.identity(), optax.add_decayed_weights(-1e-4)),
    "nested": optax.chain(optax.chain(optax.clip(1.0), ADAM), SCALE),
    "named": optax.named_chain(("adam", ADAM), ("scale", SCALE)),
    "MultiSteps": optax.chain(optax.MultiSteps(ADAM, 1), SCALE),
    "masked": optax.chain(optax.masked(ADAM, IS_HALF), optax.masked(SCALE, IS_HALF)),
    "our-chain": optax.chain(ao.chain(optax.sgd(1e-3)), SCALE),
    "round_to_params": optax.chain(optax.sgd(1e-3), ao.round_to_params(), SCALE),
    "flatten": optax.flatten(ADAM),
    "schedule_free": optax.contrib.schedule_free(ADAM, 1e-3),
}
KEEPS_UPDATES = {
    "last": optax.chain(optax.clip(1.0), ADAM),
    "average": optax.chain(ADAM, ao.average_weights(0.9)),
    "freeze": optax.chain(ADAM, optax.masked(optax.set_to_zero(), IS_SINGLE)),
    "other-leaves": optax.chain(optax.masked(ADAM, IS_HALF), optax.masked(ao.adam(0.1), IS_SINGLE)),
    "wrappers": optax.apply_if_finite(optax.MultiSteps(optax.partition({0: ADAM}, lambda _: 0), 1), 1),
}


@pytest.mark.parametrize("tx", CHANGES_UPDATES.values(), ids=CHANGES_UPDATES)
def test_a_change_after_rounding_raises_and_our_chain_fixes_it(tx):
    with pytest.raises(ValueError, match=r"adam_optax.chain\(\.\.\.\) the outermost"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    actual, expected = (
        train(ao.chain(tx), PARAMS, GRADS)[0],
        train(tx, *optax.tree.cast((PARAMS, GRADS), F32))[0],
    )
    assert_allclose(1.5 - to_float64(actual["half"]).mean(), 1.5 - expected["half"].mean(), 0.03)


@pytest.mark.parametrize("tx", KEEPS_UPDATES.values(), ids=KEEPS_UPDATES)
def test_updates_that_stay_unchanged_are_accepted(tx):
    assert_allclose(to_float64(train(tx, PARAMS, GRADS)[0]["half"]).mean(), 1.4, atol=2e-3)


def test_rounding_to_nearest_opts_out():
    tx = optax.chain(ao.adam(1.0, rounding="nearest", storage="float32"), optax.scale(0.5))
    assert_allclose(to_float64(tx.update(PARAMS, tx.init(PARAMS), PARAMS)[0]["half"]), -0.5)


def test_an_average_sees_the_final_update_or_raises():
    average, sgd = ao.average_weights(0.5), optax.sgd(1.0)
    params, state = train(ao.chain(average, sgd), jnp.zeros(()), jnp.array([-3.0]))
    assert params == ao.averaged_params(state) == 3
    for tx in (optax.chain(average, sgd), ao.chain(ao.chain(average), sgd)):
        with pytest.raises(ValueError, match="average_weights must see the final updates"):
            train(tx, jnp.zeros(()), jnp.array([-3.0]))
