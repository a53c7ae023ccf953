"""Resamples the dead units of a sparse autoencoder on scikit-learn's digits.

A new unit needs new moments. Zeroing optax's by hand leaves them with the old count, so the unit's
first steps are several times too large; `reset_state` resets its age too.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import adam_optax

UNITS, RATE = 128, 3e-3
DIGITS = jnp.asarray(load_digits().data / 16)


def encode(params, x):
    return jax.nn.relu(x @ params["encoder"].T + params["bias"][:, 0])


def loss(params, x):
    code, lengths = encode(params, x), jnp.linalg.norm(params["decoder"], axis=1)
    return (optax.squared_error(code @ params["decoder"], x).sum(1) + 0.5 * code @ lengths).mean()


def make_units(directions):
    """Each unit is one row of every leaf."""
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
    return {"encoder": directions, "decoder": directions, "bias": jnp.zeros((UNITS, 1))}


@functools.partial(jax.jit, static_argnums=(0, 3))
def train(tx, params, state, steps):
    """Also gives each unit's largest step, in learning rates."""

    def step(carry, key):
        params, state = carry
        updates, state = tx.update(
            jax.grad(loss)(params, jax.random.choice(key, DIGITS, (64,))), state, params
        )
        return (optax.apply_updates(params, updates), state), abs(updates["encoder"]).max(1) / RATE

    carry, sizes = jax.lax.scan(step, (params, state), jax.random.split(jax.random.key(steps), steps))
    return *carry, sizes.max(0)


def find_dead_units(params):
    return (encode(params, DIGITS) == 0).all(0)


def zero_by_hand(state, rows):
    mu, nu = jax.tree.map(lambda x: jnp.where(rows, 0, x), (state[0].mu, state[0].nu))
    return optax.tree.set(state, mu=mu, nu=nu)


def run_experiment(name, tx, reset_moments):
    params = make_units(jax.random.normal(jax.random.key(0), (UNITS, 64)))
    params, state, _ = train(tx, params, tx.init(params), 3000)
    dead = find_dead_units(params)
    residuals = DIGITS - encode(params, DIGITS) @ params["decoder"]  # new units point at the worst of these
    fresh = make_units(residuals[jnp.argsort(-(residuals**2).sum(1))[:UNITS]])
    params = jax.tree.map(functools.partial(jnp.where, dead[:, None]), fresh, params)
    params, state, largest = train(tx, params, reset_moments(state, dead[:, None]), 500)
    print(
        f"{name:22} resampled {dead.sum()} units; largest step {largest[dead].max():.2f} learning rates; "
        f"{(dead & find_dead_units(params)).sum()} died again; loss {loss(params, DIGITS):.3f}"
    )


run_experiment("optax, zeroed by hand", optax.adam(RATE), zero_by_hand)
run_experiment("adam_optax.reset_state", adam_optax.adam(RATE, counts="per_element"), adam_optax.reset_state)
