"""An Equinox model in bfloat16, with its gradients clipped and non-finite steps skipped."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import adam_optax

x = jax.random.normal(jax.random.key(0), (256, 4))
y = jnp.sin(x[:, :1]) * x[:, 1:2]

model = eqx.nn.MLP(4, 1, width_size=64, depth=2, dtype=jnp.bfloat16, key=jax.random.key(1))
tx = adam_optax.adamw(1e-2, max_grad_norm=1.0, skip_nonfinite=True)
state = tx.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def step(model, state, x):
    loss, grads = eqx.filter_value_and_grad(lambda m: optax.squared_error(jax.vmap(m)(x), y).mean())(model)
    updates, state = tx.update(grads, state, model)
    return eqx.apply_updates(model, updates), state, loss


losses = []
for index in range(300):
    model, state, loss = step(model, state, x.at[0].set(jnp.nan) if index == 100 else x)
    losses.append(loss)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, with {adam_optax.skipped_steps(state)} step skipped")
