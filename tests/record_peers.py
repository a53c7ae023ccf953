"""Records what real PyTorch and Keras compute, so that the tests need neither.

pip install ".[peers]" && python -m tests.record_peers
"""

import os
from pathlib import Path

import numpy as np

PATH = Path(__file__).parent / "data" / "peers.npz"

TORCH = {
    "defaults": {},
    "l2": dict(lr=0.01, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.1),
    "adamw": dict(lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "amsgrad": dict(lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True),
}
KERAS = {
    "defaults": {},
    "tuned": dict(learning_rate=0.01, beta_1=0.8, beta_2=0.99, epsilon=1e-2, weight_decay=0.1),
    "amsgrad": dict(learning_rate=0.01, amsgrad=True, global_clipnorm=1.0),
}
SHAPES = {"dense.weight": (3, 4), "dense.bias": (3,), "square.weight": (3, 3)}


def run_torch(arguments, start, grads):
    """The weights and state after 100, 200 and 300 steps."""
    import torch

    params = {name: torch.tensor(value) for name, value in start.items()}
    optimizer = torch.optim.Adam(params.items(), **arguments)
    for step in range(300):
        for name, param in params.items():
            param.grad = torch.tensor(grads[name][step])
        optimizer.step()
        if (step + 1) % 100 == 0:
            for name, param in params.items():
                for field, value in {"param": param, **optimizer.state[param]}.items():
                    yield f"{step + 1}/{name}/{field}", value.numpy().copy()


def run_keras(arguments, start, grads):
    """The weights after 200 steps."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    params = {name: keras.Variable(value) for name, value in start.items()}
    optimizer = keras.optimizers.Adam(**arguments)
    for step in range(200):
        optimizer.apply([keras.ops.array(grads[name][step]) for name in params], list(params.values()))
    return [(f"200/{name}/param", param.numpy()) for name, param in params.items()]


def main():
    rng = np.random.default_rng(0)
    start = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    decaying_grads = np.geomspace(1, 0.01, 300, dtype=np.float32)
    grads = {
        name: (rng.standard_normal((*shape[::-1], 300), np.float32) * decaying_grads).T
        for name, shape in SHAPES.items()
    }
    record = {f"start/{name}": x for name, x in start.items()} | {
        f"grads/{name}": x for name, x in grads.items()
    }
    for peer, run, cases in (("torch", run_torch, TORCH), ("keras", run_keras, KERAS)):
        for case, arguments in cases.items():
            record |= {f"{peer}/{case}/{key}": value for key, value in run(arguments, start, grads)}
    np.savez_compressed(PATH, **record)


if __name__ == "__main__":
    main()
