"""Times the step beside optax through each interface that people call it by."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import adam_optax
from benchmarks.harness import (
    TREES,
    BenchmarkCase,
    compile_case,
    format_comparison,
    format_table,
    jit_with_donation,
    make_arrays,
    make_eager_case,
    make_loop,
    make_scan_case,
    make_step_function,
    time_interleaved,
)

MEDIUM = [(1024, 1536), (1536,)] * 8


def make_adamw_builder(call, shapes):
    return lambda library, dtype: call(library.adamw(1e-3), dtype, shapes)


def build_vmap_case(library, dtype):
    shapes = [(64, 256, 256), (64, 256)] * 4
    params, rates = make_arrays(shapes, dtype, 0.02), jnp.geomspace(1e-5, 1e-2, 64)
    step = jit_with_donation(jax.vmap(lambda p, s, g, rate: make_step_function(library.adamw(rate))(p, s, g)))
    state = jax.vmap(library.adamw(1.0).init)(params)
    return compile_case(step, (params, state), make_arrays(shapes, dtype, 1e-3), rates)


def build_nnx_case(library, dtype):
    model = nnx.Sequential(*(nnx.Linear(1024, 1536, param_dtype=dtype, rngs=nnx.Rngs(i)) for i in range(8)))
    optimizer = nnx.Optimizer(model, library.adamw(1e-3), wrt=nnx.Param)
    grads = jax.tree.map(jnp.copy, nnx.state(model))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, grads):
        optimizer.update(model, grads)

    return BenchmarkCase(lambda: step(model, optimizer, grads) or model.layers[-1].kernel[...])


def build_equinox_case(library, dtype):
    tx, model = library.adamw(1e-3), eqx.nn.MLP(1024, 1024, 1280, 8, dtype=dtype, key=jax.random.key(0))
    grads = jax.tree.map(jnp.copy, eqx.filter(model, eqx.is_array))

    @eqx.filter_jit(donate="all-except-first")
    def step(grads, model, state):
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    return BenchmarkCase(make_loop(functools.partial(step, grads), (model, tx.init(grads))))


def build_sharded_case(count, library, dtype):
    mesh = jax.make_mesh((count,), ("x",), devices=jax.devices()[:count])
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    params, grads = jax.device_put(
        (make_arrays(MEDIUM, dtype, 0.02), make_arrays(MEDIUM, dtype, 1e-3)), sharding
    )
    tx = library.adamw(1e-3)
    return BenchmarkCase(
        make_loop(jit_with_donation(make_step_function(tx)), (params, tx.init(params)), grads)
    )


INTERFACES = {
    "eager `update`, mlp": make_adamw_builder(make_eager_case, TREES["mlp"]),
    "eager `update`, 1,000 leaves": make_adamw_builder(make_eager_case, TREES["many"]),
    "eager `update`, 13M": make_adamw_builder(make_eager_case, MEDIUM),
    "a step in `scan`, mlp": make_adamw_builder(make_scan_case, TREES["mlp"]),
    "a step in `scan`, 13M": make_adamw_builder(make_scan_case, MEDIUM),
    "`vmap` over 64 rates, 17M": build_vmap_case,
    "Flax NNX, 13M": build_nnx_case,
    "Equinox, 14M": build_equinox_case,
}


def report_interfaces(interfaces=INTERFACES):
    rows = []
    for name, interface in interfaces.items():
        rows.append({"Interface": name})
        for dtype in ("float32", "bfloat16"):
            benchmark_cases = {
                library: interface(library, jnp.dtype(dtype)) for library in (optax, adam_optax)
            }
            rows[-1][f"{dtype}: optax / ours, ms"] = format_comparison(
                *time_interleaved(benchmark_cases).values()
            )
    return format_table(rows)


def report_sharded():
    counts = [2**i for i in range(jax.device_count().bit_length())]
    return report_interfaces(
        {f"sharded over {n}, 13M": functools.partial(build_sharded_case, n) for n in counts}
    )
