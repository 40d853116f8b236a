import copy

import torch

import orchestrator
from orchestrator import registry
from orchestrator.data.loader import DataLoader
from orchestrator.models.building import empty_model
from orchestrator.store.cache import FileCache
from orchestrator.training.estimates import planned_objective

ARCHITECTURES = {name: registry.find("architecture", name)(kind=name) for name in registry.BUILT_IN["architecture"]}


class LearnerSetup:
    """An objective's learner with its first weights and one batch of real text, with no engine around them."""

    def __init__(self, workshop, *overrides, finished=None):
        self._workshop = workshop
        self.config = orchestrator.load(workshop.file, [f"store={workshop.folder}/unused", *overrides])
        self.objective = planned_objective(self.config, finished or {})
        self.learner = self.objective.spec.learner()
        initial = self.objective.spec.initial_weights(print)
        for name, weight in self.learner.named_parameters():
            weight.data = initial(name)
        # The same weights, without the hooks by which the learner skips unpredicted positions.
        self.model = empty_model(copy.deepcopy(self.objective.spec.model_config))
        self.model.load_state_dict(self.learner.model.state_dict(keep_vars=True), assign=True)
        (self.arrays,) = self.loader_of(self.objective).micro_batches(0, 8, self.config.train.sequence_length)
        self.batch = {name: torch.from_numpy(values) for name, values in self.arrays.items()}

    def loader_of(self, objective):
        cache = FileCache(self._workshop.folder, 1 << 30)
        return DataLoader(self.config, objective, self._workshop.prepared.result("tokens"), cache)

    def terms(self):
        counts = self.objective.label_counts(self.arrays)
        return {term: total / counts[term] for term, total in self.learner(self.batch).items()}

    def loss(self):
        return sum(self.terms().values())
