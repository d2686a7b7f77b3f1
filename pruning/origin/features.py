"""A speech model's feature extractor."""

import tempfile
from pathlib import Path

import numpy as np

from pruning.origin.installed import require
from pruning.origin.record import Origin


class FeatureExtractor:
    """A model's own way from a waveform to its encoder's inputs."""

    def __init__(self, folder: Path) -> None:
        import transformers

        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        self.sampling_rate: int = self._extractor.sampling_rate
        self.window: int | None = getattr(self._extractor, "n_samples", None)
        """The samples that every clip is padded or cut to."""

    @classmethod
    def of(cls, origin: Origin) -> "FeatureExtractor":
        require("transformers", "Reading audio for this model")
        with tempfile.TemporaryDirectory() as folder:
            origin.write_files(Path(folder))
            return cls(Path(folder))

    def __call__(self, waveform: np.ndarray) -> dict[str, np.ndarray]:
        features = self._extractor(waveform, sampling_rate=self.sampling_rate, return_tensors="np")
        return {name: values[0] for name, values in features.items()}
