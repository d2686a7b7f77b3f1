"""The training recipe: how a cut network is fine-tuned. Importing this does not import torch."""

from pydantic import BaseModel, ConfigDict

LEAST_BATCH_FOR_NORMS = 32
"""A heavy model gets a smaller batch and too few steps to recover from noisy statistics, so its norms stay frozen."""
_FULL_RATE_STEPS, _RATE_GROWTH = 2000, 0.5
"""A large step first does harm, which only a long fine-tune has the time to make good."""


class TrainingRecipe(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    rate: float
    """How far one step of a long fine-tune may move a layer's output, relative to its size."""
    train_norms: bool = False
    """Whether batch norms use each batch's statistics, for all but the end of the fine-tune."""
    augment: bool = True
    """Whether images are flipped and shifted, where that keeps their meaning."""
    features: float = 3.0
    """How much the inner features count beside the outputs' divergence."""
    labels: float = 1.0
    """The same for the labels."""

    def __str__(self) -> str:
        parts = {
            f"rate {self.rate:g}": True,
            "trained norms": self.train_norms,
            "no augmentation": not self.augment,
            f"feature weight {self.features:g}": True,
            f"label weight {self.labels:g}": self.labels,
        }
        return ", ".join(part for part, applies in parts.items() if applies)

    def gentler(self, factor: float) -> "TrainingRecipe":
        return self.model_copy(update={"rate": float(f"{self.rate / factor:.3g}")})

    def peak_rate(self, steps: float) -> float:
        """For a fine-tune of this many steps."""
        return float(self.rate * min(steps / _FULL_RATE_STEPS, 1) ** _RATE_GROWTH)


TRAINED_NORMS = TrainingRecipe(rate=1.2, train_norms=True, features=50, labels=0)
"""For a light convolutional network. Norms in training mode absorb large steps, and the features guide them."""
FROZEN_NORMS = TrainingRecipe(rate=0.08, features=6, labels=0)
"""For a heavy one."""
GENTLE = TrainingRecipe(rate=0.02)
"""It has too few steps to match the teacher everywhere, so labels show it where that matters."""


def default_recipe(has_norms: bool, batch: int) -> TrainingRecipe:
    if not has_norms:
        return GENTLE
    return TRAINED_NORMS if batch >= LEAST_BATCH_FOR_NORMS else FROZEN_NORMS
