"""Flax NNX keeps each array in a `Variable`. It passes variables to `init`, but arrays to `update`."""

import sys
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath


def is_variable(node: object) -> bool:
    """Whether `node` is an NNX variable. None can exist until the user has imported NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def unwrap(node: Any) -> Any:
    """The value of a variable or of a `jax.Ref`. Anything else is returned unchanged."""
    if is_variable(node):
        (child,) = jax.tree.leaves(node, lambda child: child is not node)
        node = node[...] if child is node else child  # a hijax variable is a leaf itself
    return node[...] if isinstance(node, jax.Ref) else node


def wrap_like(value: object, like: object) -> Any:
    """`value` in a variable like `like`, if that is one and a pytree node."""
    if not is_variable(like):
        return value
    return jax.tree.structure(like, lambda child: child is not like).unflatten([value])


def unwrap_tree(tree: Any) -> Any:
    """`tree` with each variable replaced by its value."""
    return jax.tree.map(unwrap, tree, is_leaf=is_variable)


def strip_value_suffix(path: tuple[str, ...]) -> tuple[str, ...]:
    """`path` without the "value" that a variable adds, and that a checkpoint may or may not keep.

    A parameter that is itself named "value" loses that too, and its path is still unique in its tree.
    """
    return strip_value_suffix(path[:-1]) if path[-1:] == ("value",) else path


def add_value_suffix(path: tuple[str, ...]) -> tuple[str, ...]:
    """The path that a parameter has inside a variable."""
    return (*path, "value")


def strip_variable_key(key_path: KeyPath) -> KeyPath:
    """`key_path` without the key that a variable adds. A parameter named "value" keeps its name."""
    is_wrapped = (
        len(key_path) > 1 and isinstance(key_path[-2], DictKey) and key_path[-1] == GetAttrKey("value")
    )
    return key_path[:-1] if is_wrapped else key_path
