"""How closely low-precision optimizers follow float32, on synthetic gradients. Nothing here is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_optax
from benchmarks import peers
from benchmarks.harness import BF16, F32, build_adamw_chain, format_table, make_step_function

RATE = 3e-5

# Each is built by optax and then by adam_optax, with nothing else changed.
PIPELINES = {
    "`adamw`": lambda library: library.adamw(RATE),
    "clip, `scale_by_adam`, decay, rate": lambda library: build_adamw_chain(
        library, RATE, optax.clip_by_global_norm(1.0)
    ),
    "`adam`, then 0.4× on one leaf": lambda library: library.chain(
        library.adam(RATE), optax.masked(optax.scale(0.4), {"matrix": True, "gains": False})
    ),
    "`inject_hyperparams(adamw)`": lambda library: library.chain(
        optax.inject_hyperparams(library.adamw)(RATE)
    ),
    "`schedule_free(adamw)`": lambda library: library.chain(
        optax.contrib.schedule_free(library.adamw(RATE, b1=0.0), RATE)
    ),
    "Lion": lambda library: library.chain(optax.lion(RATE)),
    "LAMB": lambda library: library.chain(optax.lamb(10 * RATE)),  # its steps shrink with the weights' size
    "Muon": lambda library: library.chain(optax.contrib.muon(RATE, consistent_rms=0.2)),
    "SGD with momentum": lambda library: library.chain(optax.sgd(RATE / 10, momentum=0.9)),
}


def measure_loss_decrease(tx, dtype, length):
    """How far a noisy quadratic's loss falls, from the weights that a layer of width 128 starts with."""
    rng = np.random.default_rng(0)
    start = {"matrix": rng.standard_normal((128, 128)) / 128**0.5, "gains": np.ones(128)}
    start = jax.tree.map(lambda x: jnp.asarray(x, BF16), start)
    target = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), start)

    @jax.jit
    def step(params, state, index):
        noise = optax.tree.random_like(jax.random.key(index), target)
        grads = jax.tree.map(lambda p, t, n: (p - t + n).astype(dtype), params, target, noise)
        return make_step_function(tx)(params, state, grads)

    def loss(params):
        return sum(np.sum((np.asarray(params[key], float) - target[key]) ** 2) for key in target)

    params = optax.tree.cast(start, dtype)
    state = tx.init(params)
    for index in range(length):
        params, state = step(params, state, index)
    return loss(start) - loss(params)


def report_pipelines(names=tuple(PIPELINES), length=600):
    """The share of optax's progress in float32 that each pipeline makes in bfloat16."""
    rows = []
    for name in names:
        build = PIPELINES[name]
        expected = measure_loss_decrease(build(optax), F32, length)
        rows.append({"Pipeline, on bfloat16 weights": name})
        for library in (optax, adam_optax):
            share = measure_loss_decrease(build(library), BF16, length) / expected
            rows[-1][library.__name__] = "NaN" if np.isnan(share) else f"{share:z.0%}"
    return format_table(rows)


def compute_updates(tx, grads):
    return np.asarray(jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1], float)


def report_step_error(length=8000):
    """Relative RMS error and gain of the steps against float32's, as noisy gradients drop tenfold."""
    # All but optax get the gradients upcast, so that the error is that of the stored moments alone.
    modes = {"optax bfloat16": (optax.scale_by_adam(), BF16)}
    for storage in ("bfloat16", "packed"):
        modes[storage] = adam_optax.scale_by_adam(storage=storage, rounding="nearest"), F32
    if not peers.get_import_error("rollfast"):
        from rollfast.optim.adam8 import scale_by_adam8

        modes["rollfast `adamw8`"] = scale_by_adam8(), F32

    rng, drop, rows = np.random.default_rng(0), length // 4, []
    noise = rng.standard_normal((length, 4096))
    noise[drop:] /= 10
    windows = [(0, drop // 20), (drop // 2, drop), (drop, 2 * drop), (length - drop // 2, length)]
    for label, scales in {"lognormal": rng.lognormal(-7, 2, 4096), "equal": 1e-3}.items():
        grads = jnp.asarray(noise * scales, BF16)
        expected = compute_updates(optax.scale_by_adam(), grads.astype(F32))
        for name, (tx, dtype) in modes.items():
            actual = compute_updates(tx, grads.astype(dtype))
            rows.append({"Scales": label, "Moments": name})
            for start, stop in windows:
                x, y = actual[start:stop], expected[start:stop]
                error, gain = np.linalg.norm(x - y) / np.linalg.norm(y), np.vdot(x, y) / np.vdot(y, y)
                rows[-1][f"Steps {start:,} to {stop:,}"] = f"{error:.3f} / {gain:.3f}"
    return f"{format_table(rows)}\n\n{peers.describe_package('rollfast')}"
