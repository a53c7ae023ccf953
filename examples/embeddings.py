"""Word vectors from Python's language reference (skip-gram), in steps that touch only a batch's rows.

The gradient with respect to a table is as large as the table. So gather the rows first, differentiate
with respect to those, and give each result to Adam as `Rows`, with the indices that it was gathered by.
"""

import functools
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_optax

WIDTH, BATCH, STEPS, WINDOW_RADIUS, NEGATIVE_COUNT = 32, 1024, 1000, 2, 4

words, text = np.unique(re.findall("[a-z]+", " ".join(topics.values()).lower()), return_inverse=True)
training, held_out = np.split(text, [len(text) * 9 // 10])
rng = np.random.default_rng(0)


def sample_batch(text, size):
    """Row indices for both tables: a word, and as its contexts one positive and several negative samples."""
    positions = rng.integers(WINDOW_RADIUS, len(text) - WINDOW_RADIUS, size)
    contexts = text[positions + rng.choice([-1, 1], size) * rng.integers(1, WINDOW_RADIUS + 1, size)]
    return {
        "word": text[positions],
        "context": np.column_stack([contexts, rng.choice(text, (size, NEGATIVE_COUNT))]),
    }


def gather(tables, indices):
    return jax.tree.map(lambda table, at: table[at], tables, indices)


def compute_scores(rows):
    return jnp.einsum("bw,bcw->bc", rows["word"], rows["context"], preferred_element_type=jnp.float32)


def loss(rows):
    return optax.sigmoid_binary_cross_entropy(
        compute_scores(rows), jnp.arange(1 + NEGATIVE_COUNT) == 0
    ).mean()


# Each row is corrected by its own age, so a rare word's first step is as large as a common word's was.
tx = adam_optax.adam(1e-2, counts="lazy")


@functools.partial(jax.jit, donate_argnums=(0, 1))  # without donation, every step would copy the tables
def step(tables, state, indices):
    row_grads = jax.grad(loss)(gather(tables, indices))
    grads = jax.tree.map(adam_optax.Rows, indices, row_grads)  # a repeated word's rows add up
    updates, state = tx.update(grads, state, tables)
    return optax.apply_updates(tables, updates), state


def compute_accuracy(tables, indices):
    """How often the positive sample scores above a negative one."""
    positives, negatives = jnp.split(compute_scores(gather(tables, indices)), [1], axis=1)
    return (positives > negatives).mean()


tables = {
    name: jnp.asarray(rng.normal(0, 0.1, (len(words), WIDTH)), jnp.bfloat16) for name in ("word", "context")
}
state, evaluation_indices = tx.init(tables), sample_batch(held_out, 10_000)
before = compute_accuracy(tables, evaluation_indices)
for _ in range(STEPS):
    tables, state = step(tables, state, sample_batch(training, BATCH))
print(f"held-out accuracy {before:.3f} -> {compute_accuracy(tables, evaluation_indices):.3f}")

vectors = np.asarray(tables["word"], np.float32)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
for word in ("tuple", "integer", "exception"):
    nearest = np.argsort(-vectors @ vectors[np.searchsorted(words, word)])[1:6]
    print(f"near {word}:", *words[nearest])
