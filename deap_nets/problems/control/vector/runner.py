"""Evaluation of a block of candidates on a vector environment, with one row for each."""

from collections.abc import Mapping, Sequence
from copy import copy
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from deap_nets.forward.candidate_weights import Parameters
from deap_nets.forward.population import PopulationModule
from deap_nets.genomes.candidates import Candidates, PerturbationBatch, select_candidates
from deap_nets.genomes.individual import Array
from deap_nets.genomes.noise import Noise
from deap_nets.problems.control.actions import decode_actions
from deap_nets.problems.control.backend import Backend, to_numpy
from deap_nets.problems.control.measures import MeasureFunction
from deap_nets.problems.control.policy import Policy
from deap_nets.problems.control.rollouts import SAMPLE_INTERVAL, Rollouts
from deap_nets.problems.control.runner import concatenate_rollouts
from deap_nets.problems.control.spaces import is_discrete
from deap_nets.problems.control.vector.pool import VectorEnvironmentPool
from deap_nets.problems.control.vector.rollouts import run_vector_episodes
from deap_nets.system.devices import use_exact_cudnn


class PopulationActor:
    """Computes `Policy.forward` with a different network for each row, and samples its inputs.

    Args:
        policy: Supplies the spaces, the clipping threshold and the action limits.
        network: The candidates' networks, from `PopulationModule.bind`.
        buffers: The "mean" and "scale" that standardize observations.
        sentinels: Values to leave out of the observation sums, from `find_sentinels`.
        backend: The environment's backend.
        row_count: The number of candidates.
    """

    def __init__(
        self,
        policy: Policy,
        network: Any,
        buffers: Mapping[str, Array],
        sentinels: Array,
        backend: Backend,
        row_count: int,
    ) -> None:
        self.policy, self.network, self.backend = copy(policy), network, backend
        self.network_device = next(policy.network.parameters()).device
        self.moves_inputs = self.network_device != torch.device(backend.device)
        self.policy.state, self.time_step = None, 0
        for name, module in policy.network.named_modules():
            if callable(getattr(module, "reset", None)):
                attrgetter(f"{name}.reset" if name else "reset")(network)()
        xp, dtype, shape = backend.xp, backend.float_dtype, (row_count, *policy.mean.shape)
        self.factor = backend.repeat_rows(1 / buffers["scale"], row_count, dtype)
        self.offset = backend.repeat_rows(-buffers["mean"] / buffers["scale"], row_count, dtype)
        self.clip = policy.farthest.item()
        self.action_dtype = backend.get_dtype(policy.actions.dtype)
        limit_dtype = xp.float32 if self.action_dtype == xp.float32 else xp.float64
        self.limits = [backend.repeat_rows(row, row_count, limit_dtype) for row in policy.limits]
        if not policy.limits[0].any() and (policy.limits[1] == 1).all():
            self.limits[:2] = None, None
        self.sentinels = () if np.isnan(sentinels).all() else backend.convert(sentinels, dtype)
        self.sums = backend.create_zeros((2, *shape), dtype)
        self.nan_counts = backend.create_zeros((row_count,), xp.int64)
        self.visited = (
            backend.create_zeros(shape, dtype) if is_discrete(policy.observations) else None
        )

    def __call__(self, observations: Any, is_running: Any) -> Any:
        backend, policy, xp = self.backend, self.policy, self.backend.xp
        raw = backend.flatten_observations(policy.observations, observations)
        inputs = backend.standardize(raw, self.factor, self.offset, self.clip)
        if not backend.is_host or backend.contains_nan(inputs):
            is_nan = xp.isnan(inputs)
            self.nan_counts += is_nan.reshape(len(is_nan), -1).any(1) & is_running
            inputs = xp.where(is_nan, 0, inputs)
        if self.visited is not None:
            self.visited = xp.maximum(self.visited, raw * is_running[:, None])
        if self.time_step % SAMPLE_INTERVAL == 0:
            self._add_sample(raw, inputs, is_running)
        self.time_step += 1
        tensor = backend.to_tensor(inputs)
        if self.moves_inputs:
            tensor = tensor.to(self.network_device)
        outputs = backend.convert(policy.run_network(tensor, self.network))
        actions = decode_actions(policy.actions, outputs, self.limits, xp)
        return backend.convert(actions, self.action_dtype)

    def _add_sample(self, raw: Any, inputs: Any, is_running: Any) -> None:
        is_included = is_running.reshape(-1, *[1] * (inputs.ndim - 1))
        for sentinel in self.sentinels:
            is_included = is_included & (raw != sentinel)
        sample = self.backend.xp.where(is_included, inputs, 0)
        total, total_of_squares = self.sums
        total += sample
        total_of_squares += sample * sample


class VectorRolloutRunner:
    """Runs episodes in batches. A result may depend on its row and on the batch's first seed."""

    def __init__(
        self,
        pool: VectorEnvironmentPool,
        policy: Policy,
        noise: Noise,
        sentinels: Array,
        measure_function: MeasureFunction | None,
    ) -> None:
        self.pool, self.policy, self.noise = pool, policy, noise
        self.sentinels, self.measure_function = sentinels, measure_function
        self.engine = PopulationModule(policy.network, noise.layout)

    def run_episodes(
        self, candidates: Candidates, seeds: Sequence[int], buffers: Mapping[str, Array]
    ) -> Rollouts:
        """Run one episode for each candidate, with the seed at the same index."""
        blocks = self.pool.split_episodes(len(seeds))
        with use_exact_cudnn(self.noise.device):
            results = [self._run_block(candidates[each], seeds[each], buffers) for each in blocks]
        return concatenate_rollouts(results)

    def _run_block(
        self, candidates: Candidates, seeds: Sequence[int], buffers: Mapping[str, Array]
    ) -> Rollouts:
        pool, count = self.pool, len(seeds)
        with pool.acquire_instance(count, seeds[0]) as env:
            if env.num_envs > count:  # the further rows need a network too
                candidates = select_candidates(
                    candidates, (np.arange(env.num_envs) % count).tolist()
                )
            network = self.engine.bind(self._build_parameters(candidates))
            actor = PopulationActor(
                self.policy, network, buffers, self.sentinels, pool.backend, env.num_envs
            )
            totals = run_vector_episodes(pool, env, seeds, actor, self.measure_function)
        return Rollouts(
            **totals._asdict(),
            observation_sums=to_numpy(actor.sums.sum(1, dtype=pool.backend.xp.float64))[None],
            nan_observation_counts=to_numpy(actor.nan_counts)[:count],
            visited=np.empty((count, 0))
            if actor.visited is None
            else to_numpy(actor.visited)[:count],
        )

    def _build_parameters(self, candidates: Candidates) -> Parameters:
        noise = self.noise
        if not isinstance(candidates, PerturbationBatch):
            return noise.layout.unpack(torch.asarray(np.array(candidates), device=noise.device))
        if noise.repair:
            return noise.layout.unpack(noise.build_genomes(candidates))
        return noise.parameters(candidates)
