from pathlib import Path

import pytest
import torch

from tests.pruning.archive.models import Cnn, Text, export_cnn, export_text, saved


@pytest.fixture(scope="session")
def cnn(tmp_path_factory: pytest.TempPathFactory) -> tuple[Cnn, Path]:
    torch.manual_seed(0)
    model = Cnn().eval()
    return model, saved(export_cnn(model), tmp_path_factory.mktemp("cnn"))


@pytest.fixture(scope="session")
def text(tmp_path_factory: pytest.TempPathFactory) -> tuple[Text, Path]:
    torch.manual_seed(0)
    model = Text().eval()
    return model, saved(export_text(model), tmp_path_factory.mktemp("text"), extra_files={"tokenizer.json": "{}"})
