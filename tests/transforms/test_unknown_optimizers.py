"""`low_precision` around transformations that it knows only by their data flow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import adam_optax as ao
from tests.helpers import (
    BF16,
    F16,
    F32,
    assert_identical,
    compute_gain,
    compute_ulp,
    sample_normal,
    to_float64,
    train,
)

START = (sample_normal(2048) / 8 + 1.5).astype(BF16)
GRADS = (sample_normal(50, 2048) + 0.5).astype(BF16)


@pytest.mark.parametrize("name", ["dog", "dowg", "prodigy", "dadapt_adamw", "cocob"])
def test_an_optimizer_that_measures_distance_does_not_measure_rounding_noise(name):
    tx = getattr(contrib, name)(1.0)
    actual = ao.float32_params(*train(ao.low_precision(tx), START, GRADS))
    expected = train(tx, START.astype(F32), GRADS.astype(F32))[0]
    assert_allclose(
        compute_gain(actual - to_float64(START), to_float64(expected) - to_float64(START)), 1, 0.05
    )


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_users_copy_of_the_weights_is_exact(dtype):
    def decay_toward_start(updates, start, params):
        return updates + 0.1 * (start - params), start

    tx, start = (
        ao.low_precision(optax.GradientTransformation(jnp.copy, decay_toward_start)),
        sample_normal(512, dtype=dtype),
    )
    assert_identical(train(tx, start, jnp.zeros((20, 512), dtype))[0], start)


@pytest.mark.parametrize(
    "tx",
    [
        contrib.schedule_free(optax.adam(1e-3, b1=0), 1e-3),
        contrib.sam(optax.adam(1e-3), optax.chain(contrib.normalize(), optax.sgd(0.01))),
        contrib.madgrad(1e-3),
    ],
    ids=["schedule_free", "sam", "madgrad"],
)
def test_compensated_weights_follow_float32_when_the_state_holds_weights(tx):
    actual = train(ao.low_precision(tx, rounding="compensated"), START, GRADS)[0]
    expected = train(tx, START.astype(F32), GRADS.astype(F32))[0]
    assert (abs(to_float64(actual) - expected) <= compute_ulp(expected, BF16)).all()


class CyclicState(NamedTuple):
    count: jax.Array


def test_a_users_counter_does_not_seed_the_rounding_alone():
    cyclic = optax.GradientTransformation(
        lambda _: CyclicState(jnp.int32(0)),
        lambda updates, state, _: (updates, CyclicState((state.count + 1) % 4)),
    )
    weights, _ = train(
        ao.chain(cyclic, optax.sgd(1e-4)), jnp.full(2048, 1.5, BF16), jnp.ones((2000, 2048), BF16)
    )
    assert_allclose(to_float64(weights).mean(), 1.3, atol=5e-3)


def test_a_state_that_starts_as_none():
    remember = optax.GradientTransformation(lambda _: None, lambda updates, state, _: (updates, updates))
    tx, grads = ao.chain(remember, optax.sgd(0.5)), {"w": jnp.ones(2)}
    assert_identical(
        tx.update(grads, tx.init(grads)), optax.chain(remember, optax.sgd(0.5)).update(grads, tx.init(grads))
    )


@pytest.mark.parametrize(
    "tx",
    [
        ao.chain(optax.clip(1), optax.sgd(1e-3)),
        ao.chain(optax.sgd(lambda _: 1e-3)),
        ao.chain(optax.adam(1e-3), storage="float32"),
        ao.chain(ao.adam(1e-3)),
        ao.chain(ao.adam(1e-3, storage="float32")),
        ao.chain(optax.adam(1e-3, mu_dtype=F32)),
        ao.chain(optax.sgd(1e-3), rounding="compensated"),
        *(ao.adam(1e-3, storage=storage) for storage in ("packed", "float32", "bfloat16")),
    ],
)
def test_float32_gradients_of_16_bit_weights_need_params(tx):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2, BF16)))


@pytest.mark.parametrize("inner", [optax.sgd(0.5), optax.adam(0.5), ao.adam(0.5)])
def test_a_state_that_proves_float32_weights_needs_no_params(inner):
    tx = ao.chain(inner)
    assert_allclose(tx.update(jnp.ones(2), tx.init(jnp.ones(2)))[0], -0.5, 1e-4)
