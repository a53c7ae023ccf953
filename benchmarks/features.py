"""Accumulation, rows and the other features of a training loop, each beside its peer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adam_optax
from benchmarks import peers, training
from benchmarks.harness import (
    BF16,
    CLIP,
    CLIP_AND_SKIP,
    F32,
    compile_case,
    count_parameters,
    format_comparison,
    format_table,
    get_peak_bytes,
    jit_with_donation,
    make_arrays,
    make_eager_case,
    make_jit_case,
    make_scan_case,
    make_step_function,
    time_interleaved,
)

RATE, MICRO_BATCHES, DECAY = 1e-3, 8, 0.999
DTYPES = {"float32": F32, "bfloat16": BF16}
SIZES = [[(1024, 256)] * 10, [(10240, 256)] * 10]
TABLES = [[(100_000, 64)], [(1_000_000, 64)]]


def compare_cases(cases, sizes):
    """A case is its name, our builder and its peers by name. Each is a function of the shapes."""
    rows = []
    for name, ours, others in cases:
        rows_by_peer = {peer: {"Ours": name, "Peer": peer} for peer in others}
        for shapes in sizes:
            benchmark_cases = {label: build(shapes) for label, build in {name: ours, **others}.items()}
            times, n = time_interleaved(benchmark_cases), count_parameters(shapes)
            temporaries = {
                label: f"{memory.temp_size_in_bytes / n:.2f}" if memory else "n/a"
                for label, (_, memory, _) in benchmark_cases.items()
            }
            for peer, row in rows_by_peer.items():
                row[f"{n / 1e6:.2g}M: peer / ours, ms"] = format_comparison(times[peer], times[name])
                row[f"{n / 1e6:.2g}M: temporary B/parameter"] = f"{temporaries[peer]} / {temporaries[name]}"
        rows += rows_by_peer.values()
    return format_table(rows)


def make_case_builder(tx, dtype, call=make_jit_case, **options):
    return functools.partial(call, tx, dtype, **options)


def report_low_precision(sizes=SIZES):
    """`low_precision` around optax's optimizers, on bfloat16 weights."""
    optimizers = {"lion": optax.lion(RATE), "sgd": optax.sgd(RATE, momentum=0.9), "adam": optax.adam(RATE)}
    cases = [
        (
            f"`low_precision({name})`, {interface}",
            make_case_builder(adam_optax.low_precision(tx), BF16, call),
            {f"`optax.{name}`": make_case_builder(tx, BF16, call)},
        )
        for name, tx in optimizers.items()
        for interface, call in {
            "eager": make_eager_case,
            "`jit`": make_jit_case,
            "`scan`": make_scan_case,
        }.items()
    ]
    return compare_cases(cases, sizes)


def report_accumulation(sizes=SIZES, names=None):
    """The mean time of a call, over whole cycles."""
    accumulated_chain = functools.partial(adam_optax.chain, accumulate=MICRO_BATCHES)
    lion, muon = optax.lion(RATE), optax.contrib.muon(RATE)
    pipelines = {
        "`adamw`": (adam_optax.adamw(RATE, accumulate=MICRO_BATCHES), optax.adamw(RATE)),
        "`chain(clip, adamw)`": (
            accumulated_chain(CLIP, adam_optax.adamw(RATE)),
            optax.chain(CLIP, optax.adamw(RATE)),
        ),
        "`chain(lion)`": (accumulated_chain(lion), lion),
        "`chain(muon)`": (accumulated_chain(muon), muon),
    }
    cases = [
        (
            f"{pipeline}, {name}",
            make_case_builder(ours, dtype, cycle=MICRO_BATCHES),
            {
                "`optax.MultiSteps`": make_case_builder(
                    optax.MultiSteps(inner, MICRO_BATCHES), dtype, cycle=MICRO_BATCHES
                )
            },
        )
        for pipeline, (ours, inner) in pipelines.items()
        for name, dtype in DTYPES.items()
        if pipeline in (names or pipelines)
    ]
    return compare_cases(cases, sizes)


def sample_uniform(rng, length, count):
    return rng.integers(length, size=count)


def sample_zipf(rng, length, count):
    """The k-th most frequent row has probability proportional to 1/k, and a random index."""
    frequencies = 1 / np.arange(1, length + 1)
    return rng.choice(rng.permutation(length), count, p=frequencies / frequencies.sum())


def build_rows_case(optimizer, sample_indices, dtype, shapes, count=4096):
    ((length, width),) = shapes
    indices = jnp.asarray(sample_indices(np.random.default_rng(0), length, count))
    return optimizer(*make_arrays(shapes, dtype, 0.02), indices, *make_arrays([(count, width)], dtype, 1e-3))


def build_sparse_case(weights, indices, values):
    tx = adam_optax.adam(RATE, counts="lazy")
    return compile_case(
        jit_with_donation(make_step_function(tx)),
        (weights, tx.init(weights)),
        adam_optax.Rows(indices, values),
    )


def build_train_step_case(weights, indices, values):
    """Its time includes the lookup and the backward pass of a loss whose gradient is these rows."""
    tx = adam_optax.adam(RATE, counts="lazy")
    step = adam_optax.make_train_step(lambda table, indices, values: jnp.vdot(table[indices], values), tx)
    return compile_case(
        jit_with_donation(lambda *args: step(*args)[:2]), (weights, tx.init(weights)), indices, values
    )


def build_dense_case(weights, indices, values):
    """The dense gradient is made beforehand, and is not timed."""
    tx, grads = optax.adam(RATE), jnp.zeros_like(weights).at[indices].add(values)
    return compile_case(jit_with_donation(make_step_function(tx)), (weights, tx.init(weights)), grads)


def report_rows(sizes=TABLES):
    others = {"dense `optax.adam`": build_dense_case}
    if not peers.get_import_error("torch"):
        others["PyTorch's `SparseAdam`"] = peers.build_sparse_adam
    cases = [
        (
            f"{interface}, {distribution}, {name}",
            functools.partial(build_rows_case, build_case, sample_indices, dtype),
            {
                peer: functools.partial(build_rows_case, optimizer, sample_indices, dtype)
                for peer, optimizer in others.items()
            },
        )
        for name, dtype in DTYPES.items()
        for distribution, sample_indices in {"uniform": sample_uniform, "Zipf": sample_zipf}.items()
        for interface, build_case in {
            "`Rows`": build_sparse_case,
            "`make_train_step`": build_train_step_case,
        }.items()
    ]
    return f"{compare_cases(cases, sizes)}\n\n{peers.describe_package('torch')}"


def make_optax_average():
    """A final transformation that averages the updated weights with `optax.incremental_update`."""

    def update(updates, average, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 1 - DECAY)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def report_offload(sizes=SIZES):
    tx = adam_optax.adamw(RATE)
    ours = make_case_builder(adam_optax.offload_state(tx), F32)
    return compare_cases(
        [("`offload_state`", ours, {"our state on the device": make_case_builder(tx, F32)})], sizes
    )


def report_pipeline(sizes=SIZES, widths=(160, 512)):
    """Clip, skip, AdamW with a schedule, accumulate and average: alone, and within a training step."""
    rate = optax.warmup_cosine_decay_schedule(0.0, RATE, 100, 10_000)
    ours = adam_optax.chain(
        adam_optax.adamw(rate, accumulate=MICRO_BATCHES, **CLIP_AND_SKIP),
        adam_optax.average_weights(DECAY, every=MICRO_BATCHES),
    )
    baseline = optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate), make_optax_average()),
        MICRO_BATCHES,
        should_skip_update_fn=optax.skip_not_finite,
    )
    cases, whole = [], []
    for name, dtype in DTYPES.items():
        our_builder, peer_builder = (
            make_case_builder(tx, dtype, cycle=MICRO_BATCHES) for tx in (ours, baseline)
        )
        cases.append((name, our_builder, {"optax": peer_builder}))
        for width in widths:
            steps = {
                label: training.build_training_case(tx, dtype, width, MICRO_BATCHES)
                for label, tx in {"optax": baseline, "ours": ours}.items()
            }
            whole.append(
                {
                    "Weights": name,
                    "Width": width,
                    "optax / ours, ms": format_comparison(*time_interleaved(steps).values()),
                    "Peak MB": " / ".join(
                        f"{get_peak_bytes(step.memory) / 1e6:.0f}" for step in steps.values()
                    ),
                }
            )
    optimizer_table = compare_cases(cases, sizes)
    return f"The optimizer alone:\n\n{optimizer_table}\n\nA whole training step:\n\n{format_table(whole)}"
