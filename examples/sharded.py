"""Data-parallel training with the optimizer's state split over the devices (ZeRO-1)."""

import jax
import jax.numpy as jnp
import optax

import adam_optax

jax.config.update("jax_num_cpu_devices", 8)  # virtual devices, where there is no accelerator
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

x = jax.device_put(jax.random.normal(jax.random.key(0), (512, 64)), jax.NamedSharding(mesh, jax.P("data")))
weights = jax.device_put(jnp.zeros((64, 64), jnp.bfloat16), jax.NamedSharding(mesh, jax.P()))
tx = adam_optax.shard_state(adam_optax.adamw(1e-2), mesh, "data")


@jax.jit
def train(weights, state, x):
    def step(carry, _):
        weights, state = carry
        loss, grads = jax.value_and_grad(lambda w: optax.squared_error(x @ w, x).mean())(weights)
        updates, state = tx.update(grads, state, weights)
        return (optax.apply_updates(weights, updates), state), loss

    return jax.lax.scan(step, (weights, state), length=300)


(weights, state), losses = train(weights, tx.init(weights), x)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
for name, array in (("weights", weights), ("mu", state[0].mu)):
    print(f"{name}: {array.shape} in all, {array.addressable_shards[0].data.shape} on each device")
