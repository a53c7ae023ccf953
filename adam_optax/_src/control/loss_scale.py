"""Dynamic loss scaling, with the defaults of PyTorch's `GradScaler`."""

import jax.numpy as jnp
from jax import Array

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
_MIN_SCALE, _MAX_SCALE = 2.0**-30, 2.0**126  # the scale and its inverse stay normal in float32


def update_scale(scale: Array, growth_count: Array, overflowed: Array, stepped: Array) -> tuple[Array, Array]:
    """Halves the scale on overflow, and doubles it after `GROWTH_INTERVAL` steps without one."""
    growth_count = jnp.where(overflowed, 0, growth_count + stepped.astype(jnp.int32))
    grows = growth_count >= GROWTH_INTERVAL
    scale = jnp.where(overflowed, scale / 2, jnp.where(grows, scale * 2, scale))
    return jnp.clip(scale, _MIN_SCALE, _MAX_SCALE), jnp.where(grows, 0, growth_count)
