"""Every mode against the float64 reference, at sizes that span many GPU blocks.

`make test-gpu` selects these. Inputs are NumPy arrays, because each eager operation compiles a GPU kernel.
"""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import adam_optax as ao
from tests.helpers import (
    F32,
    MODES,
    VARIANTS,
    compute_gain,
    compute_reference_moments,
    compute_reference_steps,
    compute_relative_error,
    make_step_function,
    to_float64,
)

pytestmark = pytest.mark.gpu

RATE, STEP_COUNT, INITIAL_WEIGHT = 2.0**-7, 12, 1.5
SHAPES = {"aligned": (256, 256), "odd": (64, 65), "vector": (100_003,)}
CASES = [
    *(("adam", mode) for mode in MODES),
    *(("nadamw", mode) for mode in ("float32", "bfloat16", "packed")),
    *(("amsgrad", mode) for mode in ("float32", "bfloat16", "float16")),
]


def sample_gradients(shape, dtype):
    return (np.random.default_rng(0).standard_normal((STEP_COUNT, *shape)) + 0.5).astype(dtype)


def run_steps(tx, params, grads):
    """The master weights and the state after `STEP_COUNT` jitted steps with donated buffers."""
    step, state = jax.jit(make_step_function(tx), donate_argnums=(0, 1)), jax.jit(tx.init)(params)
    params = jax.device_put(params)
    for index in range(STEP_COUNT):
        params, state = step(params, state, jax.tree.map(lambda g, index=index: g[index], grads))
    return jax.jit(ao.float32_params)(params, state), state


def assert_matches_reference(actual, expected, is_float32):
    assert_allclose(compute_gain(actual, expected), 1, 0.02)
    assert compute_relative_error(actual, expected) < (1e-5 if is_float32 else 0.3)


def assert_training_matches_reference(tx, dtype, is_float32, **variant):
    grads = {name: sample_gradients(shape, dtype) for name, shape in SHAPES.items()}
    params = {name: np.full(shape, INITIAL_WEIGHT, dtype) for name, shape in SHAPES.items()}
    weights, state = run_steps(tx, params, grads)
    _, mu, nu = jax.jit(ao.moments)(state)
    for name in SHAPES:
        expected = RATE * compute_reference_steps(grads[name], **variant).sum(0)
        assert_matches_reference(INITIAL_WEIGHT - to_float64(weights[name]), expected, is_float32)
        *_, (expected_mu, expected_nu) = compute_reference_moments(grads[name])
        assert_matches_reference(mu[name], expected_mu, is_float32)
        assert_matches_reference(nu[name], expected_nu, is_float32)


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_weights_and_moments_match_the_float64_reference(name, mode):
    (dtype, options), (factory, variant) = MODES[mode], VARIANTS[name]
    is_float32 = dtype == F32 and "storage" not in options
    assert_training_matches_reference(factory(RATE, **options), dtype, is_float32, **variant)


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "compensated"])
def test_a_chain_matches_the_float64_reference(mode):
    dtype, options = MODES[mode]
    tx = ao.chain(optax.clip_by_global_norm(1e3), ao.scale_by_adam(), optax.scale(-RATE), **options)
    assert_training_matches_reference(tx, dtype, dtype == F32)


@pytest.mark.parametrize("mode", ["float32", "bfloat16"])
def test_rows_match_the_float64_reference(mode):
    """Each selected row appears twice in every step, so the scatter has to sum duplicates."""
    (dtype, _), selected = MODES[mode], np.arange(0, 4096, 8, dtype=np.int32)
    values = sample_gradients((2 * len(selected), 65), dtype)
    rows = ao.Rows(np.tile(selected, (STEP_COUNT, 2)), values)
    table, _ = run_steps(ao.adam(RATE, counts="lazy"), np.full((4096, 65), INITIAL_WEIGHT, dtype), rows)
    displacement = INITIAL_WEIGHT - to_float64(table)
    expected = RATE * compute_reference_steps(sum(np.split(to_float64(values), 2, axis=1))).sum(0)
    assert_matches_reference(displacement[selected], expected, dtype == F32)
    assert_array_equal(np.delete(displacement, selected, axis=0), 0)
