import numpy as np
import torch

from pruning.ranking.criteria import _Reader
from pruning.ranking.grams import Gram
from pruning.timing.clock import quiet


def test_units_as_wide_as_grouped_query_heads_are_scored_with_several_threads():
    units, each, generator = 3, 192, torch.Generator().manual_seed(0)
    x, matrix = (torch.randn(rows, units * each, generator=generator) for rows in (2000, 16))
    gram = Gram(torch.linalg.inv(x.T @ x / len(x)), x.mean(0), x.var(0), matrix, torch.ones(16), 1, 1)
    with quiet(2):
        scores = _Reader(gram, np.arange(units * each).reshape(units, each)).scores()
    for unit, score in enumerate(scores):
        rest = x[:, torch.arange(units * each) // each != unit]
        lost = x @ matrix.T - rest @ torch.linalg.lstsq(rest, x @ matrix.T).solution
        torch.testing.assert_close(score.float(), lost.square().sum() / len(x), rtol=1e-3, atol=0)
