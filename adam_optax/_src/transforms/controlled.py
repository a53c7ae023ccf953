"""Control options for a whole pipeline, including those that are given to an Adam inside it."""

import functools
from collections.abc import Callable
from typing import cast

import jax
from jax import Array

from adam_optax._src import checks, enclosing, sharding, tree
from adam_optax._src.base import StepContext, Transform, TransformConfig, get_config
from adam_optax._src.config import ControlConfig, StorageConfig
from adam_optax._src.control import decision
from adam_optax._src.fields import from_control_state, is_control_state, to_control_state
from adam_optax._src.transform import Adam
from adam_optax._src.transforms.chain import Chain
from adam_optax._src.transforms.low_precision import LowPrecision
from adam_optax._src.transforms.pipeline_call import PipelineCall, get_trained_weights
from adam_optax._src.tree import Params, State
from adam_optax.layout import ControlState


def add_control(pipeline: LowPrecision, control: ControlConfig) -> TransformConfig:
    """`pipeline` under these control options, and those of the Adams and chains directly inside it."""
    if control.is_enabled or _extract_control(pipeline.build(), may_clip=True)[1]:
        return Controlled(pipeline.build(), control)
    return pipeline


def _extract_control(tx: Transform, may_clip: bool) -> tuple[Transform, list[ControlConfig]]:
    """`tx` without its stateful control options, and those. They include clipping only if `may_clip`."""
    match config := get_config(tx):
        case Chain(transforms=transforms):
            results = [_extract_control(child, may_clip and not i) for i, child in enumerate(transforms)]
            chain = Chain(tuple(child for child, _ in results))
            return chain.build(), [control for _, found in results for control in found]
        case LowPrecision(tx=inner):
            inner, found = _extract_control(inner, may_clip)
            return config.replace(tx=inner).build(), found
        case Adam(control=control) | Controlled(control=control):
            found = []
            if isinstance(config, Controlled):
                inner, found = _extract_control(config.tx, may_clip and control.max_grad_norm is None)
                config = config.replace(tx=inner)
            if not control.is_stateful:
                return config.build(), found
            if may_clip or control.max_grad_norm is None:
                return config.replace(control=ControlConfig()).build(), [control, *found]
            clipping = ControlConfig(control.max_grad_norm, grad_specs=control.grad_specs)
            return config.replace(control=clipping).build(), [control.replace(max_grad_norm=None), *found]
    return tx, []


def _merge_controls(controls: list[ControlConfig]) -> ControlConfig:
    options = {}
    for control in controls:
        for name, value in control.get_fields().items():
            if value is not None and value is not False and options.setdefault(name, value) is not value:
                raise ValueError(f"{name} is given twice in this chain, and governs all of it. Give it once.")
    return ControlConfig(**options)


class Controlled(TransformConfig):
    """A `LowPrecision` under control options.

    The control state is outermost, unless only one transformation inside has stateful options. Then it
    stays in that one's state, where it would be in `optax.chain`.
    """

    tx: Transform
    control: ControlConfig

    def __post_init__(self) -> None:
        self._parts  # noqa: B018 (raises now if the options conflict)

    @functools.cached_property
    def _parts(self) -> tuple[LowPrecision, ControlConfig, bool]:
        """The pipeline without control options, all those options, and whether their state is outermost."""
        pipeline, inner_controls = _extract_control(self.tx, self.control.max_grad_norm is None)
        is_outermost = self.control.is_stateful or len(inner_controls) > 1
        return (
            cast(LowPrecision, get_config(pipeline)),
            _merge_controls([self.control, *inner_controls]),
            is_outermost,
        )

    @property
    def merged_control(self) -> ControlConfig:
        return self._parts[1]

    @property
    def decides_steps(self) -> bool:
        return self.merged_control.is_stateful

    def init(self, params: Params) -> State:
        pipeline, control, is_outermost = self._parts
        if not is_outermost:
            return self.tx.init(params)
        storage = StorageConfig(pipeline.storage)
        weights = get_trained_weights(tree.read_references(params))
        state = sharding.replicate_scalars(decision.init_control(control, storage, weights, None), weights)
        return state._replace(inner_state=pipeline.init(params))

    def step(
        self, updates: Params, state: State, params: Params, context: StepContext
    ) -> tuple[Params, State]:
        pipeline, config, _ = self._parts
        control, join_state = self._split_state(state)
        if (control_params := decision.evaluate_control(config, control, context.extra_args)) is None:
            return pipeline.step(updates, state, params, context)  # an enclosing chain has the options
        call = PipelineCall.from_gradients(control_params, config.grad_specs, control, updates, params)
        if control.mini_step is not None:
            enclosing.check_chain_counts_steps(updates)
            extra_args = {
                name: value for name, value in context.extra_args.items() if name != "sample_weight"
            }
            context = context._replace(extra_args=extra_args, micro_batch_count=control.mini_step + 1)
        if call.decision.should_update is not None:
            context = context._replace(should_update=call.decision.should_update)

        def run_pipeline(grads: Params, should_update: Array | None) -> tuple[Params, State]:
            step_context = context._replace(should_update=should_update)
            return pipeline.compute_updates(grads, control.inner_state, params, step_context)

        updates, new = call.run(run_pipeline, control.inner_state, context.should_update)
        inner = pipeline.update_averages(updates, new.inner_state, params, context)
        return updates, join_state(new._replace(inner_state=inner))

    def _split_state(self, state: State) -> tuple[ControlState, Callable[[ControlState], State]]:
        """The control state around the state of the bare pipeline, and the inverse function."""
        _, config, is_outermost = self._parts
        if not config.is_stateful:
            return ControlState(state), lambda new: new.inner_state
        if is_outermost:
            if not isinstance(state, ControlState):
                raise checks.make_state_mismatch_error()
            return state, lambda new: new
        nodes, treedef = jax.tree.flatten(state, is_control_state)
        indices = [index for index, node in enumerate(nodes) if is_control_state(node)]
        if len(indices) != 1:
            raise checks.make_state_mismatch_error()
        (index,), control = indices, to_control_state(nodes[indices[0]])

        def join_state(new: ControlState) -> State:
            new_nodes = treedef.flatten_up_to(new.inner_state)
            node = new._replace(inner_state=new_nodes[index])
            node = node if isinstance(nodes[index], ControlState) else from_control_state(node)
            return treedef.unflatten([*new_nodes[:index], node, *new_nodes[index + 1 :]])

        inner = treedef.unflatten([*nodes[:index], control.inner_state, *nodes[index + 1 :]])
        return control._replace(inner_state=inner), join_state
