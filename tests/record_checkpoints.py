"""Saves a small checkpoint of each state layout, with the weights that resuming it gives.

    python -m tests.record_checkpoints

Saved files represent users' checkpoints and are never rewritten: this adds only missing layouts.
"""

from pathlib import Path

import jax
import optax
from flax import serialization

import adam_optax as ao
from tests.helpers import BF16, F16, F32, get_first, sample_normal

CHECKPOINT_DIRECTORY = Path(__file__).parent / "data" / "checkpoints"
SCHEDULE = optax.linear_schedule(0.05, 0.01, 20)

LAYOUTS = {
    "float32": (F32, ao.adamw(SCHEDULE, weight_decay=SCHEDULE, mask={"w": True, "b": False})),
    "bfloat16": (BF16, ao.adam(0.05)),
    "amsgrad": (F32, ao.amsgrad(0.05)),
    "raw_amsgrad": (F32, ao.interop.torch_adam(0.05, amsgrad=True)),
    "packed": (F32, ao.adam(0.05, storage="packed")),
    "aged": (F32, ao.adam(0.05, counts="lazy")),
    "compensated_bfloat16": (BF16, ao.adam(0.05, rounding="compensated")),
    "compensated_version_2": (BF16, ao.adam(0.05, rounding="compensated")),
    "compensated_float16": (F16, ao.adam(0.05, rounding="compensated")),
    "skipping": (F32, ao.adam(0.05, skip_nonfinite=True)),
    "every_wrapper": (BF16, ao.adam(0.05, counts="per_element", rounding="compensated", skip_nonfinite=True)),
    "scheduled_betas": (F32, ao.adam(0.05, b2=optax.linear_schedule(0.9, 0.999, 20))),
    "accumulating": (F32, ao.adam(0.05, accumulate=3, skip_nonfinite=True)),
    "averaged": (F32, ao.chain(ao.adam(0.05), ao.average_weights(0.9, every=2))),
    "compensated_chain": (BF16, ao.chain(ao.scale_by_adam(), optax.scale(-0.05), rounding="compensated")),
    "last_link": (BF16, ao.monitor(optax.chain(ao.adam(0.05, rounding="nearest"), ao.round_to_params()))),
    "weighted_accumulation": (F32, ao.adam(0.05, accumulate=4)),
    "spike_threshold": (F32, ao.adam(0.05, spike_threshold=4.0)),
    "loss_scale": (F16, ao.adam(0.05, loss_scale="dynamic")),
    "controlled_chain": (
        F32,
        ao.chain(optax.clip(1.0), ao.adam(SCHEDULE), accumulate=3, skip_nonfinite=True),
    ),
    "averaged_version_3": (F32, ao.chain(ao.adam(0.05), ao.average_weights(0.9, every=2, start_step=3))),
}
# These were recorded in classes that only `convert_state` reads now.
MIGRATED_LAYOUTS = ("accumulating", "averaged")


def train_layout(name, params, grads, state=None):
    """The parameters and state after a stack of gradients, with the extra inputs that the layout needs."""
    tx = LAYOUTS[name][1]

    def run_step(carry, grad):
        params, state = carry
        extra_args = {"sample_weight": 1 + abs(grad["b"][0])} if name == "weighted_accumulation" else {}
        if name == "loss_scale":
            grad = jax.tree.map(lambda g: (g * (ao.get_loss_scale(state) / 1024)).astype(g.dtype), grad)
        updates, state = tx.update(grad, state, params, **extra_args)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(run_step, (params, tx.init(params) if state is None else state), grads)[0]


def make_gradients(dtype, seed):
    return {
        "w": sample_normal(10, 8, 8, seed=seed, dtype=dtype).at[::2, 0].set(0),
        "b": sample_normal(10, 8, seed=seed),
    }


def decode_checkpoint(params, state):
    """The count, moments and master weights, independent of the layout."""
    return dict(zip(("count", "mu", "nu"), ao.moments(state)), weights=ao.float32_params(params, state))


def main():
    CHECKPOINT_DIRECTORY.mkdir(exist_ok=True)
    for name, (dtype, _) in LAYOUTS.items():
        if not (path := CHECKPOINT_DIRECTORY / f"{name}.msgpack").exists():
            params, state = train_layout(name, get_first(make_gradients(dtype, 0)), make_gradients(dtype, 1))
            grads = make_gradients(dtype, 2)
            record = dict(params=params, state=state, readings=decode_checkpoint(params, state), grads=grads)
            path.write_bytes(
                serialization.to_bytes(record | {"resumed": train_layout(name, params, grads, state)[0]})
            )


if __name__ == "__main__":
    main()
