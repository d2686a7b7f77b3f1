"""The training recipe of the next fine-tune.

No probe predicts which recipe suits a cut, so brief fine-tunes try them: first the default, its usual rival and a
line search on the rate, then what Optuna's TPE proposes from those results.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from pruning.training.recipe import FROZEN_NORMS, GENTLE, TRAINED_NORMS, TrainingRecipe, default_recipe
from search.fine_tunes import FineTune
from search.space import Space

STEPS_TO_JUDGE_TRAINED_NORMS = 200
"""Their noise takes many steps to repay, so a much briefer fine-tune would vote against the best recipe."""
_RATE_STEP, _RATE_RANGE = 3.0, (0.01, 10.0)
"""Factors on the usual rate for trained or frozen norms."""
_CLEARLY_BETTER = 0.02
"""By less than this share a brief fine-tune does not unseat the default, which is known to suit a long one."""
_GENTLER = 4.0
_LED_BY_FEATURES = TrainingRecipe(rate=0.08, features=20, labels=0)
"""The rival of the gentle recipe. A deeply cut transformer recovers faster with it."""


class RecipeSearch:
    def __init__(self, space: Space, tunes: Sequence[FineTune], seed: int) -> None:
        self._choices, self._seed = space.training, seed
        self.default = self._possible(default_recipe(space.training.norms, space.effort.training_batch))
        self._frozen = self._possible(default_recipe(space.training.norms, batch=1))
        self._may_train_norms = self.default.train_norms
        self._tried: dict[TrainingRecipe, float | None] = {}
        """The log of the share of its loss that each recipe's brief fine-tune left. None while that runs."""
        self._is_default_unjudged = False
        for tune in tunes:
            if tune.order.rung == 1 and (recipe := tune.order.training) and self._tried.get(recipe) is None:
                self._tried[recipe] = math.inf if tune.has_failed else tune.log_share_left
                if recipe == self.default and recipe.train_norms and tune.is_finished:
                    self._is_default_unjudged = tune.trained.steps < STEPS_TO_JUDGE_TRAINED_NORMS / 2

    @property
    def has_gained(self) -> bool:
        return any(value < 0 for value in self._results.values())

    def best(self) -> TrainingRecipe:
        """If none has gained, however gentle, the brief fine-tunes were more likely too short than too bold."""
        if self._is_default_unjudged:
            return self.default
        results = self._results
        if results and not self.has_gained:
            return self._possible(GENTLE)
        lead = {self.default: _CLEARLY_BETTER * (results.get(self.default, 0) < 0)}
        return min(results, key=lambda recipe: results[recipe] - lead.get(recipe, 0), default=self.default)

    def propose(self) -> TrainingRecipe:
        """One that has not been tried."""
        planned = (recipe for recipe in self._planned() if recipe not in self._tried)
        return next(planned, None) or self._ask(len(self._tried))

    def around_best(self, number: int) -> TrainingRecipe:
        """For finalists that train side by side. The rate is what a brief fine-tune tells worst."""
        best = self.best()
        return _at_rate(best, (1, 2, 1 / 2)[number]) if number < 3 else self._ask(len(self._tried) + number)

    def gentler(self, recipe: TrainingRecipe, has_gained: bool) -> TrainingRecipe:
        if not has_gained and recipe.rate / _GENTLER > GENTLE.rate:
            return self._possible(GENTLE)
        return _at_rate(recipe, 1 / _GENTLER)

    @property
    def _results(self) -> dict[TrainingRecipe, float]:
        return {recipe: value for recipe, value in self._tried.items() if value is not None and value < math.inf}

    def _planned(self) -> Iterator[TrainingRecipe]:
        yield self.default
        yield self._possible(_LED_BY_FEATURES if self.default.rate == GENTLE.rate else FROZEN_NORMS)
        best = self.best()
        if self._results and not self.has_gained:
            best = self.gentler(min(self._results, key=lambda recipe: recipe.rate), has_gained=False)
        yield best
        rates = [recipe.rate for recipe in self._tried if recipe.train_norms == best.train_norms]
        steps = {1 / _RATE_STEP: best.rate == min(rates), _RATE_STEP: best.rate == max(rates)}
        # A bold recipe starts near the highest rate that it bears, and a gentle one well below.
        for factor in sorted(steps, reverse=best.rate <= GENTLE.rate):
            if steps[factor] and _RATE_RANGE[0] <= self._factor(best) * factor <= _RATE_RANGE[1] and len(rates) < 4:
                yield _at_rate(best, factor)
                return

    def _ask(self, number: int) -> TrainingRecipe:
        """The study is rebuilt from the results every time, since the database is the only record."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed, spans = int(np.random.default_rng([self._seed, number]).integers(2**31)), self._distributions()
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=seed)
        )
        for recipe, value in self._results.items():
            params = recipe.model_dump()
            params["rate"] = float(np.clip(self._factor(recipe), *_RATE_RANGE))
            params["train_norms"] &= self._may_train_norms
            study.add_trial(optuna.trial.create_trial(value=value, params=params, distributions=spans))
        params = study.ask(spans).params
        rate = params["rate"] * (TRAINED_NORMS if params["train_norms"] else self._frozen).rate
        return TrainingRecipe.model_validate(
            params | {"rate": float(f"{rate:.3g}"), "features": round(params["features"], 2)}
        )

    def _distributions(self) -> dict[str, BaseDistribution]:
        def one_of(usual: Any, others: list[Any], is_open: bool) -> BaseDistribution:
            return CategoricalDistribution([usual, *others * is_open])

        return {
            "rate": FloatDistribution(*_RATE_RANGE, log=True),
            "features": FloatDistribution(0.3, 300, log=True),
            "train_norms": one_of(False, [True], self._may_train_norms),
            "augment": one_of(True, [False], self._choices.images),
            "labels": one_of(0.0, [1.0, 3.0], self._choices.labels),
        }

    def _possible(self, recipe: TrainingRecipe) -> TrainingRecipe:
        return recipe.model_copy(update={"labels": float(recipe.labels * self._choices.labels)})

    def _factor(self, recipe: TrainingRecipe) -> float:
        return recipe.rate / (TRAINED_NORMS if recipe.train_norms else self._frozen).rate


def _at_rate(recipe: TrainingRecipe, factor: float) -> TrainingRecipe:
    return recipe.model_copy(update={"rate": float(f"{recipe.rate * factor:.3g}")})
