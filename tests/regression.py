"""A small regression problem for the tests of model libraries."""

import jax
import jax.numpy as jnp

from tests.helpers import sample_normal

X = sample_normal(32, 4)
Y = X @ sample_normal(4, 2, seed=1)


def compute_loss(prediction):
    return jnp.mean((prediction - Y) ** 2)


def mask_matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)
