"""Trains a small byte-level transformer with optax and with adam_optax, and compares them."""

import argparse
import functools
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import adam_optax

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 64, 16


def load_text(path=None):
    """Windows of bytes for training, and every tenth one held out."""
    files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    if len(text) < 10 * (CONTEXT + 1):
        raise ValueError(f"{path} has {len(text)} bytes; training needs at least {10 * (CONTEXT + 1)}.")
    windows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    held_out = windows[::10]
    return np.delete(windows, np.s_[::10], axis=0), held_out[:: max(1, len(held_out) // 512)]


def init_model(seed, dtype, width=WIDTH, layers=LAYERS):
    rng = np.random.default_rng(seed)

    def init_matrix(rows, columns, scale=None):
        return rng.standard_normal((rows, columns), np.float32) * (scale or rows**-0.5)

    def block():
        attention = {
            "norm1": np.ones(width),
            "qkv": init_matrix(width, 3 * width),
            "mix": init_matrix(width, width),
        }
        return attention | {
            "norm2": np.ones(width),
            "up": init_matrix(width, 4 * width),
            "down": init_matrix(4 * width, width),
        }

    params = {"bytes": init_matrix(256, width, 0.5), "positions": init_matrix(CONTEXT, width, 0.5)}
    params |= {
        "blocks": [block() for _ in range(layers)],
        "norm": np.ones(width),
        "head": init_matrix(width, 256),
    }
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), params)


def normalize(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def loss(params, windows):
    """Nats for each byte. Activations are float32 throughout, so that only the optimizers differ."""
    params, windows = optax.tree.cast(params, jnp.float32), windows.astype(jnp.int32)
    x = params["bytes"][windows[:, :-1]] + params["positions"]
    for block in params["blocks"]:
        qkv = (normalize(x, block["norm1"]) @ block["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = jnp.where(np.tri(CONTEXT, dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -1e9)
        x += (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ block["mix"]
        x += jax.nn.relu(normalize(x, block["norm2"]) @ block["up"]) @ block["down"]
    logits = normalize(x, params["norm"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def train_step(tx, params, state, windows):
    updates, state = tx.update(jax.grad(loss)(params, windows), state, params)
    return optax.apply_updates(params, updates), state


def train(tx, dtype, text, steps, seed=0, progress=iter):
    """The held-out loss and the optimizer's state."""
    training, held_out = text
    params = init_model(seed, dtype)
    state = tx.init(params)
    for batch in progress(np.random.default_rng(seed).integers(len(training), size=(steps, BATCH))):
        params, state = jax.block_until_ready(train_step(tx, params, state, training[batch]))
    return float(jax.jit(loss)(params, held_out)), state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="any file (default: Python's standard library)")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()
    try:
        if args.steps < 1:
            raise ValueError(f"--steps must be at least 1, but is {args.steps}.")
        text = load_text(args.text)
        ours, theirs = adam_optax.adamw(args.learning_rate), optax.adamw(args.learning_rate)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    runs = {
        "optax float32": (theirs, jnp.float32),
        "optax bfloat16": (theirs, jnp.bfloat16),
        "adam_optax bfloat16": (ours, jnp.bfloat16),
    }
    lines = [f"\n{'':20}{'held-out loss':>15}{'state bytes':>14}"]
    for name, (tx, dtype) in runs.items():
        progress = functools.partial(tqdm, desc=f"{name:20}", disable=None)  # None: only on a terminal
        final, state = train(tx, dtype, text, args.steps, progress=progress)
        lines.append(f"{name:20}{final:15.4f}{sum(x.nbytes for x in jax.tree.leaves(state)):14,}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
