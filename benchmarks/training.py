"""A whole training step: forward, backward and update, for the demo's model at larger widths."""

import functools

import jax.numpy as jnp
import numpy as np

from benchmarks.harness import (
    compile_case,
    jit_with_donation,
)
from examples import language_model


def build_training_case(tx, dtype, width, cycle=1):
    """On two windows of text. A width of 512 makes 13M parameters."""
    windows = np.random.default_rng(0).integers(256, size=(2, language_model.CONTEXT + 1))
    params = language_model.init_model(0, dtype, width=width, layers=4)
    step = jit_with_donation(functools.partial(language_model.train_step, tx))
    return compile_case(step, (params, tx.init(params)), jnp.asarray(windows), cycle=cycle)
