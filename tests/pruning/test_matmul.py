import pytest
import torch

from pruning.matmul import gram, quick_matmul

SETTING = torch.backends.mkldnn.matmul


@pytest.mark.parametrize(
    ("abilities", "is_switched"),
    [({"avx512_bf16": True}, True), ({"avx512_bf16": True, "amx_bf16": True}, False), ({}, False)],
)
def test_products_go_to_onednn_only_where_it_will_not_round_and_only_for_a_while(abilities, is_switched, monkeypatch):
    monkeypatch.setattr("pruning.matmul.cpu_abilities", lambda: abilities)
    before = SETTING.fp32_precision
    with pytest.raises(KeyError), quick_matmul():
        inside = SETTING.fp32_precision
        raise KeyError

    assert before != "bf16" and (inside, SETTING.fp32_precision) == ("bf16" if is_switched else before, before)


def test_quick_products_keep_the_precision_of_float32_on_this_processor():
    x, y = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    exact = x.double() @ y.double()
    with quick_matmul():
        product = x @ y

    assert (product - exact).abs().max() < 1e-3 < (x.bfloat16().float() @ y.bfloat16().float() - exact).abs().max()


@pytest.mark.parametrize("shape", [(5, 3), (40, 193), (2, 30, 700), (8, 2000)])
def test_a_gram_matrix_made_in_strips_is_the_whole_product(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    torch.testing.assert_close(gram(x), x.mT @ x)
