import torch

from pruning.matmul import quick_matmul


def test_quick_products_keep_the_precision_of_float32_and_leave_no_setting_behind():
    x, y = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with quick_matmul():
        product = x @ y
    torch.testing.assert_close(product.double(), x.double() @ y.double(), rtol=0, atol=1e-3)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
