"""Trains the model of language_model.py on partly corrupted batches, with and without `spike_threshold`."""

import argparse

import jax
import jax.numpy as jnp
import language_model
import numpy as np

import adam_optax

LEARNING_RATE, CORRUPTION_PROBABILITY = 3e-3, 0.05
FIRST_CORRUPTED_STEP = 100  # `spike_threshold` skips nothing during its warm-up


def corrupt_batches(batches, rng):
    """`batches` with some replaced by one repeated byte, as in a damaged file, and how many are."""
    is_corrupted = rng.random(len(batches)) < CORRUPTION_PROBABILITY
    is_corrupted[:FIRST_CORRUPTED_STEP] = False
    repeated_bytes = rng.integers(256, size=(len(batches), 1, 1), dtype=np.uint8)
    return np.where(is_corrupted[:, None, None], repeated_bytes, batches), is_corrupted.sum()


def train_model(tx, batches, seed):
    params = language_model.init_model(seed, jnp.float32)
    state = tx.init(params)
    for windows in batches:
        params, state = language_model.train_step(tx, params, state, windows)
    return params, state


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    if args.steps < 1 or args.seed < 0:
        parser.error(
            f"--steps must be at least 1 and --seed at least 0, but are {args.steps} and {args.seed}."
        )

    training, held_out = language_model.load_text()
    rng = np.random.default_rng(args.seed)
    clean = rng.choice(training, (args.steps, language_model.BATCH))
    corrupted, corrupted_count = corrupt_batches(clean, rng)
    runs = {
        "clean batches": (clean, {}),
        "no protection": (corrupted, {}),
        "max_grad_norm=1": (corrupted, {"max_grad_norm": 1.0}),
        "spike_threshold=6": (corrupted, {"spike_threshold": 6.0}),
    }
    print(f"{corrupted_count} of {args.steps} batches are corrupted.")
    print(f"{'':20}{'held-out loss':>14}{'skipped steps':>15}")
    for name, (batches, options) in runs.items():
        params, state = train_model(adam_optax.adamw(LEARNING_RATE, **options), batches, args.seed)
        skipped_count = int(adam_optax.skipped_steps(state)) if "spike_threshold" in options else 0
        print(
            f"{name:20}{jax.jit(language_model.loss)(params, held_out):14.4f}{skipped_count:15}", flush=True
        )


if __name__ == "__main__":
    main()
