import copy
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import prunery
from prunery._export import plain, tensors_in
from pruning.archive.reader import read
from pruning.checkpoint import write_checkpoint
from pruning.cutter import Cutter, open_cutter
from pruning.modifiers.base import Subject
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.structure.analysis import analyse
from pruning.structure.controls import restrict


def pruned(model, folder, *args, drop=(), ratio=0.5, keep_code=False, **kwargs):
    """Cut every group by `ratio`, and drop the branches whose names start with one of `drop`."""
    dense = read(prunery.export(model, args, folder / "dense.pt2", kwargs=kwargs))
    analysis = restrict(analyse(dense), CutOptions(keep_code=keep_code))
    cutter = Cutter(Subject(analysis, CutOptions(criterion="l2")))
    with torch.no_grad():
        cutter.rank_by_weights()
    dropped = [branch.name for branch in analysis.branches if branch.name.startswith(drop)]
    assert bool(dropped) == bool(drop), [branch.name for branch in analysis.branches]
    write_checkpoint(
        cutter.cut(cutter.widths.uniform(ratio).with_choices("drop", dict.fromkeys(dropped, 0))),
        dense,
        folder / "result",
    )
    return folder / "result"


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def assert_round_trip(model, folder, *args, **kwargs):
    dense_size, kind = size_of(model), type(model)
    assert prunery.apply_recipe(model, folder) is model
    assert type(model) is kind and size_of(model) < 0.8 * dense_size
    got, expected = (tensors_in(plain(module(*args, **kwargs))) for module in (model.eval(), prunery.load(folder)))
    assert_close(got, expected)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    dist.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def from_torchvision(name):
    model = pytest.importorskip("torchvision").models.get_model(name, num_classes=10)
    images = torch.randn(3, 3, 32, 32)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    model(images)  # With its initial statistics, MobileNetV2 gives nearly zero for any input.
    return model, (images,), {}


def distilbert(_name):
    hf = pytest.importorskip("transformers")
    config = hf.DistilBertConfig(vocab_size=50, dim=64, n_layers=2, n_heads=4, hidden_dim=128, initializer_range=0.2)
    inputs = {"input_ids": torch.randint(50, (3, 8)), "attention_mask": torch.ones(3, 8).long().tril(5)}
    return hf.DistilBertForSequenceClassification(config), (), inputs


@pytest.mark.filterwarnings("ignore:The model's config")
@pytest.mark.parametrize(
    ("build", "name", "drop"),
    [
        (from_torchvision, "resnet18", ("layer1.1", "layer3.0")),
        (from_torchvision, "mobilenet_v2", ("features.3",)),
        (distilbert, "distilbert", ("distilbert.transformer.layer.1",)),
    ],
)
def test_the_users_own_module_is_resized_and_trains_in_parallel(build, name, drop, tmp_path, process_group):
    torch.manual_seed(0)
    model, args, kwargs = build(name)
    assert_round_trip(model, pruned(model, tmp_path, *args, drop=drop, **kwargs), *args, **kwargs)

    before = copy.deepcopy(model.state_dict())
    parallel = nn.parallel.DistributedDataParallel(model.train())
    optimiser = torch.optim.SGD(parallel.parameters(), lr=0.01)
    for _ in range(2):  # DistributedDataParallel complains about unused parameters on the second step.
        optimiser.zero_grad()
        logits = tensors_in(plain(parallel(*args, **kwargs)))[0]
        nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0])).backward()
        optimiser.step()
    moved = [not torch.equal(before[name], parameter) for name, parameter in model.named_parameters()]
    assert sum(moved) > len(moved) / 2


class Attention(nn.Module):
    """Its sizes are attributes, and the number of heads happens to equal their size."""

    def __init__(self):
        super().__init__()
        self.heads, self.head_dim, self.width = 8, 8, 64
        self.qkv, self.out = nn.Linear(16, 192), nn.Linear(64, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).view(x.shape[0], 5, 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(x.shape[0], 5, self.width))


def test_sizes_held_in_attributes_are_updated(tmp_path):
    model, x = Attention(), torch.randn(3, 5, 16)
    assert_round_trip(model, pruned(model, tmp_path, x), x)
    assert (model.heads, model.head_dim, model.width, model.out.in_features) == (4, 8, 32, 32)


def test_grouped_transposed_and_channels_last_layers_inside_a_wrapper(tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=32), nn.PReLU(32), nn.ConvTranspose2d(32, 16, 2)),
        *(nn.GroupNorm(4, 16), nn.Conv2d(16, 2, 1)),
    ).to(memory_format=torch.channels_last)
    model[0].requires_grad_(False)
    x = torch.randn(3, 3, 8, 8)
    assert_round_trip(model, pruned(nn.Sequential(model), tmp_path, x), x)
    assert (model[1].groups, model[3].in_channels, model[3].out_channels, model[4].num_channels) == (16, 16, 8, 8)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last) and not model[0].weight.requires_grad


def test_recurrent_layers_and_tied_weights(tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(9, 16), nn.LSTM(16, 32, batch_first=True)
            self.back, self.out = nn.Linear(32, 16), nn.Linear(16, 9)
            self.out.weight = self.embed.weight

        def forward(self, ids):
            return self.out(self.back(self.rnn(self.embed(ids))[0]))

    model, ids = Tagger(), torch.randint(9, (3, 2))
    assert_round_trip(model, pruned(model, tmp_path, ids), ids)
    assert model.out.weight is model.embed.weight and model.rnn.hidden_size == 16


class Literal(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, width, 3), nn.Linear(4 * width, 10)

    def forward(self, x):
        return self.fc(self.conv(x).view(-1, 128))


@pytest.fixture(scope="module")
def literal_result(tmp_path_factory):
    return pruned(Literal(), tmp_path_factory.mktemp("literal"), torch.randn(2, 3, 4, 4))


def test_a_literal_size_is_named_and_the_model_is_left_alone(literal_result):
    model = Literal()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        prunery.InputError, match=r"test_recipe.py:\d+: return self.fc.*\[-1, 128\] -> \[-1, 64\]"
    ) as caught:
        prunery.apply_recipe(model, literal_result)
    assert "keep_code" in caught.value.remedy
    assert_close(model.state_dict(), before)


def test_other_code_with_the_same_tensors_is_noticed(literal_result):
    class Rectified(Literal):
        def forward(self, x):
            return self.fc(self.conv(x).relu().flatten(1))

    with pytest.raises(prunery.InputError, match="other outputs"):
        prunery.apply_recipe(Rectified(), literal_result)


def test_another_model_and_another_folder_are_refused(literal_result, tmp_path):
    with pytest.raises(prunery.InputError, match=r"another model: conv.bias has the shape \[16\]"):
        prunery.apply_recipe(Literal(16), literal_result)
    with pytest.raises(prunery.InputError, match=r"no weights for 0\.weight"):
        prunery.apply_recipe(nn.Sequential(nn.Linear(2, 2)), literal_result)
    with pytest.raises(prunery.InputError, match=r"Cannot read recipe\.json"):
        prunery.apply_recipe(Literal(), tmp_path)


class Downsample(nn.Module):
    """As in diffusers, it asserts its width, and may have no weights to show the new one."""

    def __init__(self, channels, convolve):
        super().__init__()
        self.channels = channels
        self.step = nn.Conv2d(channels, channels, 3, 2, 1) if convolve else nn.AvgPool2d(2)

    def forward(self, x):
        assert x.shape[1] == self.channels
        return self.step(x)


@pytest.mark.parametrize("keep_code", [False, True])
def test_a_width_that_only_an_assert_reads_is_updated(tmp_path, keep_code):
    layers = nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), Downsample(16, True), Downsample(16, False), nn.Conv2d(16, 3, 1)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 10, 10)
    assert_round_trip(model, pruned(model, tmp_path, x, keep_code=keep_code), x)
    assert (model[2].channels, model[3].channels) == (8, 8)


class Shuffled(nn.Module):
    """It has an attribute to update, a harmless reshape, and between them an assert that no edit can satisfy."""

    def __init__(self):
        super().__init__()
        self.width, self.first, self.last = 32, nn.Conv2d(3, 32, 3), nn.Linear(32, 3)

    def forward(self, x):
        x = self.first(x).relu().view(-1, self.width, 6, 6)
        assert x.shape[1] % 4 == 0
        return self.last(x.reshape(x.shape[0], x.shape[1], -1).mean(2))


class Folded(Literal):
    def forward(self, x):
        rows = self.conv(x).view(-1, 128)
        return self.fc(rows)


@pytest.mark.parametrize(
    ("kind", "side", "ratio", "line"),
    [(Shuffled, 8, 0.3, "assert x.shape[1] % 4 == 0"), (Folded, 4, 0.5, "rows = self.conv(x).view(-1, 128)")],
)
def test_the_one_line_at_fault_is_named(tmp_path, kind, side, ratio, line):
    with pytest.raises(prunery.InputError) as caught:
        prunery.apply_recipe(kind(), pruned(kind(), tmp_path, torch.randn(2, 3, side, side), ratio=ratio))
    (named,) = [text for text in caught.value.detail.splitlines() if "test_recipe.py" in text]
    assert line in named


class WindowBlock(nn.Module):
    """As in SwinIR: the view takes its width from the tensor, but attention takes its own from the stream."""

    def __init__(self):
        super().__init__()
        self.heads, self.embed, self.qkv, self.out = 4, nn.Linear(3, 16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 256), nn.Linear(256, 3)

    def forward(self, x):
        x = self.embed(x)
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = self.up(x).relu()
        batch, _, inner = hidden.shape
        return self.down(hidden.view(batch, 3, 2, inner))


def test_keep_code_cuts_sizes_that_come_from_tensors_and_attributes_but_no_others(tmp_path):
    model, x = WindowBlock(), torch.randn(2, 6, 3)
    assert_round_trip(model, pruned(model, tmp_path, x, keep_code=True), x)
    assert (model.up.out_features, model.qkv.out_features, model.embed.out_features) == (128, 48, 16)

    model, x = Attention(), torch.randn(3, 5, 16)
    assert_round_trip(model, pruned(model, tmp_path, x, keep_code=True), x)

    model = Literal()
    prunery.apply_recipe(model, pruned(model, tmp_path, torch.randn(2, 3, 4, 4), keep_code=True))
    assert model.conv.out_channels == 32


@pytest.mark.parametrize(("keep_code", "drop"), [(True, ()), (False, ("transformer.h.0.attn",))])
def test_gpt2_generates_with_its_cache_and_says_that_its_config_is_stale(tmp_path, keep_code, drop):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4, initializer_range=0.3)
    model, ids = hf.GPT2LMHeadModel(config), torch.randint(50, (2, 5))
    folder = pruned(model, tmp_path, input_ids=ids, keep_code=keep_code, drop=drop)
    with pytest.warns(UserWarning, match="config still states the dense sizes"):
        prunery.apply_recipe(model.eval(), folder)
    assert (model.transformer.h[1].attn.split_size, model.transformer.h[1].mlp.c_fc.nf) == (16, 64)
    past = model(ids[:, :3]).past_key_values
    assert_close(model(ids[:, 3:], past_key_values=past).logits, prunery.load(folder)(input_ids=ids)["logits"][:, 3:])


def test_a_model_in_bfloat16_inside_a_wrapper_that_the_export_lacked(tmp_path):
    inner, x = Attention(), torch.randn(3, 5, 16)
    folder = pruned(inner, tmp_path, x)
    prunery.apply_recipe(nn.ModuleDict({"steps": nn.ModuleList([inner])}).bfloat16(), folder)
    assert_close(inner(x.bfloat16()).float(), prunery.load(folder)(x), atol=0.02, rtol=0.02)


def test_other_code_may_look_at_the_layers_of_a_dropped_branch(tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))

        def forward(self, x):
            last = self.branch.get_submodule("2")
            assert last.bias is None and last.in_features == 32
            return x + self.branch(x.to(last.weight.dtype))

    model, x = nn.Sequential(nn.Linear(3, 8), Residual(), nn.Linear(8, 2)), torch.randn(2, 3)
    assert_round_trip(model, pruned(model, tmp_path, x, drop=("1.branch",)), x)
    assert model.double()(x.double()).dtype == torch.float64
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]


class CachesItsBias(nn.Module):
    """As LeViT's attention does."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)
        self.bias, self.cache = nn.Parameter(torch.randn(16)), {}

    def train(self, mode=True):
        self.cache = {} if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if "bias" not in self.cache:
            self.cache["bias"] = 2 * self.bias
        return self.last((self.first(x) + self.cache["bias"]).relu())


@torch.no_grad()
def test_what_a_layer_cached_from_its_dense_weights_is_neither_exported_nor_left_behind(tmp_path):
    model, x = CachesItsBias().eval(), torch.randn(3, 8)
    model(x)
    dense = read(prunery.export(model, (x,), tmp_path / "dense.pt2"))
    cut = open_cutter(dense, [x], CutOptions()).cut(Plan(choices={"narrow": {"first": 6}}))
    write_checkpoint(cut, dense, tmp_path)

    prunery.apply_recipe(model, tmp_path)

    assert model.bias.shape == (6,) and not model.training
    torch.testing.assert_close(model(x), cut.network(x)[0])
