"""Moments as two float arrays: optax's layout. Each array's dtype determines its rounding."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adam_optax._src.numerics.adam import Fraction, safe_sqrt
from adam_optax._src.numerics.casting import cast_for_storage, upcast
from adam_optax._src.numerics.random_bits import RoundingKeys, hash_random_bits


class Dense(NamedTuple):
    """Implements `base.Moments`."""

    mu: Array
    nu: Array

    @property
    def reference_array(self) -> Array:
        return self.mu

    def dequantize(self, dtype: DTypeLike) -> tuple[Fraction, Array]:
        return Fraction(upcast(self.mu, dtype)), upcast(self.nu, jnp.finfo(dtype).dtype)

    def get_rms(self, dtype: DTypeLike) -> Array:
        return safe_sqrt(upcast(self.nu, jnp.finfo(dtype).dtype))

    def quantize(self, mu: Fraction, nu: Array, keys: RoundingKeys, data: Array, fast: bool = False) -> Self:
        # A rounding consumes at most 16 bits, so one hash serves both moments.
        bits = hash_random_bits(keys.moments, data)
        return self._replace(
            mu=cast_for_storage(mu.divide(), self.mu.dtype, bits),
            nu=cast_for_storage(nu, self.nu.dtype, bits << 16, signed=False),
        )
