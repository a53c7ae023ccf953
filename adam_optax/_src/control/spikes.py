"""Detects spikes of the gradient norm, from moving statistics of its logarithm."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from adam_optax.layout import SpikeStatistics

WARMUP_STEPS = 100
MAX_CONSECUTIVE_SPIKES = 50  # a rise that lasts longer is the new level
_DECAY = 0.99
_MIN_DEVIATION = 0.05  # so that a nearly constant norm does not make every 1% change a spike
# From this many samples on, one enters the statistics clamped to this many standard deviations.
_MIN_SAMPLE_COUNT, _MAX_DEVIATIONS = 10, 3


def init_statistics() -> SpikeStatistics:
    return SpikeStatistics(
        *(jnp.zeros((), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32, jnp.int32))
    )


def detect_spike(
    old: SpikeStatistics, log_norm: Array, threshold: ArrayLike
) -> tuple[Array, SpikeStatistics]:
    """Whether the finite `log_norm` is a spike, and the statistics with that sample."""
    error = log_norm - old.log_norm_mean
    deviation = jnp.maximum(jnp.sqrt(old.log_norm_variance), _MIN_DEVIATION)
    is_outlier = (old.sample_count >= WARMUP_STEPS) & (
        error / deviation > jnp.asarray(threshold, jnp.float32)
    )
    is_spike = is_outlier & (old.spike_streak < MAX_CONSECUTIVE_SPIKES)
    # Unclamped, one outlier would inflate the variance and hide the next.
    limit = jnp.where(old.sample_count >= _MIN_SAMPLE_COUNT, _MAX_DEVIATIONS * deviation, abs(error))
    clamped = jnp.clip(error, -limit, limit)
    rate = jnp.maximum(1 - _DECAY, 1 / (old.sample_count.astype(jnp.float32) + 1))
    return is_spike, SpikeStatistics(
        sample_count=jnp.asarray(optax.safe_increment(old.sample_count)),
        log_norm_mean=jnp.where(is_outlier & ~is_spike, log_norm, old.log_norm_mean + rate * clamped),
        log_norm_variance=(1 - rate) * (old.log_norm_variance + rate * clamped**2),
        spike_streak=jnp.where(is_spike, old.spike_streak + 1, 0),
    )
