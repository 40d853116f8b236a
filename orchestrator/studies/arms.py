"""The runs of a study, and what the store holds of each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from orchestrator.config.schema import Config
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.errors import InputError
from orchestrator.pipeline.planning import Planned, blaming, make_plan
from orchestrator.pipeline.running import Run
from orchestrator.steps.job import Compute
from orchestrator.steps.result import Result
from orchestrator.studies.held_out import Scoring, has_text
from orchestrator.studies.study import Study, Variant
from orchestrator.training.steps import settings_of


def _held_out_by(study: Study) -> tuple[float, int]:
    """The share of the documents that arms are scored on, and the seed that chooses them."""
    first = study.variants[0].config
    return 1.0 if study.held_out else (first.tokens or TokensConfig()).validation_share, first.data_seed


class Arm:
    """One variant with one seed."""

    def __init__(self, arms: Arms, variant: Variant, config: Config) -> None:
        self._arms, self.variant, self.config = arms, variant, config
        self.refresh()

    def refresh(self) -> None:
        self.run = Run(self.config, restart=self._arms.restart)

    @property
    def address(self) -> str:
        return self.config.run_url

    @property
    def inputs(self) -> dict[str, list[str]]:
        """The digests of each source's files, by what the source names."""
        steps, sources = self.run.plan.steps.values(), self.config.corpus.sources if self.config.corpus else []
        names = [source.model_dump_json(exclude={"sample", "weight", "max_bytes"}) for source in sources]
        return {
            names[one.step.argument]: [file.digest for file in one.inputs]
            for one in steps
            if one.step.kind == "extract"
        }

    @property
    def scoring(self) -> Scoring | None:
        """None where the arm's own validation serves, and until it has been exported."""
        study, text = self._arms.study, self._arms.text
        tokenizer, tokens, train, export = (
            self.run.plan.steps[name].result for name in ("tokenizer", "tokens", "train", "export")
        )
        if not (study.protocol.scores_apart and text and tokenizer and tokens and train and export):
            return None
        length = min(settings_of(variant.config).sequence_length for variant in study.variants)
        causal = (train.summary.get("objective") or self.config.objective_kind) == "clm"
        return Scoring(text, *_held_out_by(study), length, tokenizer, tokens, export, causal)

    @property
    def lacks_score(self) -> bool:
        scoring, store = self.scoring, self.config.store
        return self._arms.study.protocol.scores_apart and not (scoring and Result.open(scoring.url_in(store)))

    @property
    def is_finished(self) -> bool:
        return not self.run.plan.missing and not self.lacks_score


class Arms:
    def __init__(self, study: Study, restart: bool) -> None:
        self.study, self.restart = study, restart
        self.refresh()

    def __iter__(self) -> Iterator[Arm]:
        return iter(self._arms)

    def refresh(self) -> None:
        """Looks at the store again."""
        study, seeds = self.study, self.study.protocol.seeds
        first = make_plan(study.arm(study.variants[0], seeds[0]), restart=self.restart)
        self._of_text = make_plan(study.held_out) if study.held_out else first
        self.text = self._of_text.steps["corpus"].result
        tokenizer = first.steps["tokenizer"].result if study.protocol.shares_tokenizer else None
        self._arms = []
        for variant in study.variants:
            for seed in seeds:
                config = study.arm(variant, seed)
                if tokenizer and variant is not study.variants[0]:
                    config = config.model_copy(update={"tokenizer": TokenizerConfig(**{"from": tokenizer.url})})
                self._arms.append(Arm(self, variant, config))

    @property
    def missing(self) -> list[Planned]:
        """Each once. Until the shared tokenizer exists, the arms that will take it are planned with their own."""
        plans = [self._of_text, *(arm.run.plan for arm in self)]
        return list({planned.url: planned for plan in plans for planned in plan.missing}.values())

    def pin(self) -> None:
        """So that an arm which starts days later, or in another job, gets the same input files as the others."""
        self.refresh()
        for arm in self:  # Also a finished one, or a new file would have it trained again.
            arm.run.pin()
        self.restart = False  # The old locks are given up, and these are to be kept to.

    def release(self, arms: Iterable[Arm]) -> None:
        for arm in arms:
            arm.run.release()

    def holds_text_out(self, compute: Compute) -> bool:
        if (text := self.text) is None:
            return True
        return all(found for _, found in compute.map(has_text, [(text, *_held_out_by(self.study))]))

    def check(self) -> None:
        """Raises what can be known to be wrong before a cluster starts."""
        if len({"corpus" in arm.run.plan.kept for arm in self}) > 1:
            cause = "an earlier release built the corpus of some arms, and this one would give the others another"
            raise InputError(f"{cause}. Go back to the seeds and variants that the sweep had, or pass --restart")
        checked, inputs = set(), dict[str, list[str]]()
        for arm in self:
            if any(inputs.setdefault(source, digests) != digests for source, digests in arm.inputs.items()):
                cause = "the input files have changed since this sweep began, so its arms would get different corpora"
                raise InputError(f"{cause}. Put them back to resume, or pass --restart to begin again with these")
            if not self.restart and (warning := arm.run.plan.abandoned_work()):
                raise InputError(warning)
            if id(arm.variant) not in checked and arm.run.plan.missing:
                checked.add(id(arm.variant))
                with blaming(arm.config):
                    for planned in arm.run.plan.missing:
                        planned.step.check()
