"""Trains in several processes with sharded state, and resumes from Orbax on any number of devices.

python examples/multiprocess.py checkpoints --processes 2 --rank 0 &
python examples/multiprocess.py checkpoints --processes 2 --rank 1    # kill both at any time
python examples/multiprocess.py checkpoints --devices 8               # resumes
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import adam_optax


def train(directory, steps):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    tx = adam_optax.shard_state(adam_optax.adamw(optax.cosine_decay_schedule(0.02, 200)), mesh, "data")

    def shard_array(array, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def compute_loss(params, x):
        return optax.squared_error(x @ params["w"], jnp.tanh(x)).mean()

    @jax.jit
    def step(params, state, x):
        loss, grads = jax.value_and_grad(compute_loss)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = {"w": shard_array(np.zeros((16, 16), np.float32))}
    state = jax.jit(tx.init)(params)
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(directory.resolve(), options=options) as manager:
        start = manager.latest_step() or 0
        if start:
            params, state = manager.restore(start, args=ocp.args.StandardRestore((params, state)))
            print(f"resumed at step {start} on {mesh.size} devices", flush=True)
        for index in range(start + 1, steps + 1):
            batch = shard_array(np.random.default_rng(index).standard_normal((64, 16), np.float32), "data")
            params, state, loss = jax.block_until_ready(step(params, state, batch))
            if index % 50 == 0 or index == steps:
                manager.save(index, args=ocp.args.StandardSave((params, state)))
                manager.wait_until_finished()
                print(f"saved step {index}, loss {float(loss):.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--devices", type=int, default=2, help="CPU devices in this process")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--port", type=int, default=29500)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    if args.processes > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(
            address,
            args.processes,
            args.rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    train(args.output_directory, args.steps)


if __name__ == "__main__":
    main()
