import copy
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from helpers import random_images, seed, small_pipeline, stock_unet
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from ddpm_hf import DDPMPaperPipeline, fast
from ddpm_hf.fast.layers.int8 import Int8Filters
from ddpm_hf.fast.layers.winograd import WinogradConv2d
from ddpm_hf.fast.twin import inference_twin, training_twin
from ddpm_hf.runtime.hardware import batch_size_for
from ddpm_hf.runtime.precision import choose_precision, full_float32

CPU = torch.device("cpu")
WIDE = {"block_out_channels": (64, 64), "sample_size": 16}
SHALLOW = WIDE | {"block_out_channels": (64,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}


@torch.no_grad()
def output(pipe, x, index):
    return pipe.denoiser().network(x, torch.tensor(index, device=x.device).expand(len(x)))


def assert_same_with_gradients(layer, exact, x, tolerance):
    """`exact` is `layer` in float64. Returns the twin's output."""
    y, expected = training_twin(layer)(x), exact(x.double())
    dy = torch.randn(y.shape, generator=seed()).to(y.dtype)
    found = [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)]
    wanted = [expected, *torch.autograd.grad(expected, [x, *exact.parameters()], dy.double())]
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()
    return y


@pytest.mark.slow
@given(st.tuples(st.integers(64, 80), st.integers(1, 11), st.integers(1, 11)), st.booleans(), st.booleans())
@example((2, 97, 85), True, False)  # Large images go through in bands.
@example((2, 49, 43), True, True)
@example((1, 64, 128), False, False)
@example((1, 9, 1030), True, False)
@example((1, 5, 515), False, True)
def test_winograd_agrees_with_direct_convolution(size, channels_last, doubles):
    layer = Upsample2D(64, True, out_channels=72) if doubles else nn.Conv2d(64, 72, 3, padding=1)
    x = torch.randn(size[0], 64, *size[1:])
    x = (x.to(memory_format=torch.channels_last) if channels_last else x).requires_grad_()
    y = assert_same_with_gradients(layer, copy.deepcopy(layer).double(), x, 1e-5)
    assert "winograd" in y.grad_fn.name()


@pytest.mark.parametrize(
    ("channels", "pays"), [((96, 32), True), ((32, 64), True), ((32, 32), True), ((16, 64), False), ((3, 256), False)]
)
def test_winograd_is_used_where_it_pays(channels, pays):
    layer, x = nn.Conv2d(*channels, 3, padding=1), torch.randn(1, channels[0], 32, 32, requires_grad=True)
    y = assert_same_with_gradients(layer, copy.deepcopy(layer).double(), x, 1e-5)
    assert ("winograd" in y.grad_fn.name()) == pays


@given(st.tuples(*[st.integers(2, 6)] * 5))
def test_group_norms_gradients_agree_with_autograd(sizes):
    count, groups, members, height, width = sizes
    layer = nn.GroupNorm(groups, groups * members)
    nn.init.normal_(layer.weight)
    exact = copy.deepcopy(layer).double()
    x = torch.randn(count, groups * members, height, width).bfloat16()
    x = (3 * x + 2).to(memory_format=torch.channels_last).requires_grad_()
    assert "_GroupNorm" in assert_same_with_gradients(layer, exact, x, 2e-2).grad_fn.name()


@given(st.tuples(*[st.integers(2, 6)] * 5), st.sampled_from([0.0, 300.0]), st.booleans())
def test_group_norm_as_the_compiler_gets_it_agrees_with_autograd(sizes, mean, as_tokens):
    count, groups, members, height, width = sizes
    layer = nn.GroupNorm(groups, groups * members)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    x = (torch.randn(count, groups * members, height, width) + mean).to(memory_format=torch.channels_last)
    x = (x.flatten(2) if as_tokens else x).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        y = assert_same_with_gradients(layer, copy.deepcopy(layer).double(), x, 2e-4)
    assert y.stride(1) == 1 and "GroupNorm" not in y.grad_fn.name()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    layer, x = training_twin(nn.Dropout(rate)), torch.ones(9, 33, 31, 31, requires_grad=True)
    y = layer(x)
    dropped = (y == 0).permute(0, 2, 3, 1).flatten().float()
    assert dropped.mean() == pytest.approx(rate, abs=4e-3)
    assert y.detach().mean() == pytest.approx(1, abs=8e-3)
    for lag in range(1, 5):  # Four neighbours share a random word.
        assert (dropped[lag:] * dropped[:-lag]).mean() == pytest.approx(rate**2, abs=4e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(layer(x), y)
    assert layer.eval()(x) is x


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_attention_is_merged_for_one_head_and_gives_the_same(heads, dtype, tolerance):
    layer = Attention(16, heads=heads, dim_head=16 // heads, bias=True, norm_num_groups=4, residual_connection=True)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.5)
    x, twin = torch.randn(2, 16, 3, 5), inference_twin(layer)
    assert isinstance(twin.to_k, nn.Identity) == (heads == 1)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        found = twin(x.to(dtype))
    assert (found - layer(x)).norm() < tolerance * layer(x).norm()


VARIANTS = [
    {"downsample_type": "resnet", "upsample_type": "resnet", "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    {"down_block_types": ("ResnetDownsampleBlock2D",) * 2, "up_block_types": ("ResnetUpsampleBlock2D",) * 2},
    {"down_block_types": ("SkipDownBlock2D",) * 2, "up_block_types": ("SkipUpBlock2D",) * 2},
    {"attention_head_dim": None, "downsample_padding": 0, "resnet_time_scale_shift": "scale_shift", "act_fn": "mish"},
    {"attention_head_dim": 8, "time_embedding_type": "fourier", "mid_block_scale_factor": 2},
]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2), ("int8", 4e-2)])
@torch.no_grad()
def test_any_stock_u_net_is_converted(variant, precision, tolerance):
    unet = stock_unet(**WIDE | variant)
    twin = fast.Engine.fastest(CPU, precision).for_inference(unet, CPU)
    for count, height, width in [(1, 6, 10), (4, 16, 16), (3, 4, 4), (1, 6, 10)]:
        x, t = torch.randn(count, 3, height, width), torch.randint(1, 40, (count,))
        exact = unet(x, t).sample
        assert (twin(x, t) - exact).norm() < tolerance * exact.norm()


@torch.no_grad()
def test_hooks_are_still_called():
    unet, called = stock_unet(**WIDE, attention_head_dim=None), set()
    hooked = [layer for layer in unet.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for index, layer in enumerate(hooked):
        layer.register_forward_hook(lambda *_, index=index: called.add(index))
    fast.Engine.fastest(CPU).for_inference(unet, CPU)(torch.randn(1, 3, 16, 16), torch.tensor([5]))
    assert len(called) == len(hooked)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2), ("int8", 4e-2)])
def test_each_fast_path_agrees_with_float32(device, precision, tolerance, compiled):
    unet = stock_unet(**SHALLOW if compiled else WIDE)
    pipe, x = small_pipeline(unet).to(device), torch.randn(4, 3, 16, 16, device=device)
    if precision == "int8" and device.type != "cpu":
        with pytest.raises(ValueError, match="x86"):
            pipe.enable_fast_inference(precision)
        return
    with full_float32(device):
        expected = [output(pipe, x, t) for t in (5, 6, 30)]
        runtime = pipe.enable_fast_inference(precision, compiled)
        found = [output(pipe, x, t) for t in (5, 6, 30)]
    assert (runtime.device, runtime.precision, runtime.compiled) == (pipe.device, precision, compiled)
    for ours, exact in zip(found, expected, strict=True):
        assert 0 < (ours - exact).norm() < tolerance * exact.norm()


def test_bf16_rounds_neither_the_input_nor_the_output():
    pipe = small_pipeline(stock_unet(**SHALLOW))
    pipe.enable_fast_inference("bf16")
    x = torch.randn(1, 3, 16, 16).bfloat16().float()
    found = output(pipe, x, 5)
    assert not torch.equal(found, found.bfloat16().float())
    # This is less than half of bf16's last digit.
    assert not torch.equal(found, output(pipe, x * 1.001, 5))


@given(st.sampled_from([-30.0, 0.0, 2.0]), st.integers(1, 7), st.integers(1, 7))
def test_int8_scales_each_image_by_itself(offset, height, width):
    layer, x = nn.Conv2d(64, 72, 3, padding=1), torch.randn(4, 64, height, width) + offset
    x *= torch.tensor([1e-3, 1, 1e3, 0]).view(-1, 1, 1, 1)
    with torch.no_grad():
        found, expected, bias = Int8Filters(layer, torch.float32)(x), layer(x), layer.bias.view(-1, 1, 1)
    assert ((found - expected).flatten(1).norm(dim=1) <= 0.03 * (expected - bias).flatten(1).norm(dim=1) + 1e-5).all()


def test_a_batch_past_the_cache_is_split_without_mixing_it_up():
    unet, count = stock_unet(num_class_embeds=3), batch_size_for((3, 8, 8), CPU) + 3
    x, t, labels = torch.randn(count, 3, 8, 8), torch.randint(40, (count,)), torch.randint(3, (count,))
    found = small_pipeline(unet).denoiser().network(x, t, class_labels=labels)
    torch.testing.assert_close(found, unet(x, t, labels).sample)


def test_int8_does_not_overflow():
    layer = nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False)
    layer.weight.fill_(1)
    torch.testing.assert_close(
        Int8Filters(layer, torch.float32)(x := torch.ones(1, 64, 4, 4)), layer(x), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_packed_filters_follow_the_weights_and_can_be_copied(precision):
    pipe, x = small_pipeline(stock_unet(**SHALLOW)), torch.randn(1, 3, 16, 16)
    pipe.enable_fast_inference(precision)
    before = output(pipe, x, 5)
    assert torch.equal(output(copy.deepcopy(pipe), x, 5), before)
    assert pickle.loads(pickle.dumps(pipe.engine)) == pipe.engine
    pipe.unet.up_blocks[0].resnets[1].conv2.weight.data.mul_(-3)
    exact = pipe.unet(x, 5).sample
    assert (output(pipe, x, 5) - exact).norm() < 0.1 * (before - exact).norm()


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_saved_weights_and_the_bound_are_untouched(tmp_path, precision):
    pipe, images = small_pipeline(stock_unet(**WIDE)), random_images(1, (16, 16, 3))
    weights, bound = copy.deepcopy(pipe.unet.state_dict()), pipe.bits_per_dim(images, seed(), num_evaluations=4)
    pipe.enable_fast_inference(precision)
    pipe(num_inference_steps=1)
    pipe.save_pretrained(tmp_path)
    torch.testing.assert_close(DDPMPaperPipeline.from_pretrained(tmp_path).unet.state_dict(), weights, rtol=0, atol=0)
    assert pipe.bits_per_dim(images, seed(), num_evaluations=4).mean == pytest.approx(bound.mean, rel=1e-4)


def test_training_mode_is_train_in_all_but_layout():
    stock, x = stock_unet(), torch.randn(2, 3, 8, 8)
    ours = training_twin(copy.deepcopy(stock).train())
    outputs = []
    for network in (stock.train(), ours):
        torch.manual_seed(1)
        outputs.append(network(x, 3).sample)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("features", "expected"), [({"avx2": True}, "fp32"), ({"avx512_f": True}, "fp32"), ({"avx512_bf16": True}, "bf16")]
)
def test_bf16_is_chosen_only_where_the_processor_has_it(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_precision(CPU) == expected


def test_filters_that_were_packed_from_other_weights_are_not_kept():
    pipe, x = small_pipeline(stock_unet(**SHALLOW)), torch.randn(1, 3, 16, 16)
    pipe.enable_fast_inference("fp32")
    weight, waiting = pipe.unet.conv_out.weight.data, pipe.denoiser()
    weight.mul_(2)
    waiting.for_inference()(x, 5)
    weight.div_(2)
    torch.testing.assert_close(output(pipe, x, 5), pipe.unet(x, 5).sample)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_packed_filters_let_go_of_a_network_that_was_replaced(precision):
    pipe, x = small_pipeline(stock_unet(**WIDE)), torch.randn(2, 3, 8, 8)
    pipe.enable_fast_inference(precision)
    before, replaced = output(pipe, x[:1], 5), pipe.unet
    pipe.unet = copy.deepcopy(replaced)
    for weight in replaced.parameters():
        weight.data.add_(1)
    assert torch.equal(output(pipe, x[:1], 5), before)
    assert (output(pipe, x, 5)[:1] - before).norm() < 0.04 * before.norm()


def pruned_for_good(unet):
    for layer in unet.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            prune.remove(prune.l1_unstructured(layer, "weight", 0.3), "weight")


def hooked_by_accelerate(unet):
    for layer in unet.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            add_hook_to_module(layer, ModelHook())


@pytest.mark.parametrize(
    "change",
    [pruned_for_good, hooked_by_accelerate, lambda unet: unet.enable_layerwise_casting(torch.bfloat16, torch.float32)],
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 4e-2)])
def test_a_network_that_other_tools_changed_gives_the_same(change, precision, tolerance):
    pipe, x = small_pipeline(stock_unet(**WIDE, attention_head_dim=None)), torch.randn(1, 3, 8, 8)
    change(pipe.unet)
    exact = output(pipe, x, 5)
    pipe.enable_fast_inference(precision)
    assert (output(pipe, x, 5) - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_denoiser_can_be_mapped_differentiated_and_pickled(precision):
    pipe, x = small_pipeline(stock_unet(**WIDE)), torch.randn(2, 1, 3, 8, 8)

    def gradients():
        denoiser = pipe.denoiser()
        denoiser(x[0], 9)
        copied = pickle.loads(pickle.dumps(denoiser))
        mapped = torch.vmap(lambda x: copied(x, 9).x0)(x)
        return mapped, torch.func.grad(lambda x: denoiser(x, 9).x0.square().sum())(x[0])

    exact = gradients()
    pipe.enable_fast_inference(precision)
    for ours, theirs in zip(gradients(), exact, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_rounded_filters_follow_a_change_that_keeps_their_sum():
    pipe, x = small_pipeline(stock_unet(**SHALLOW)), torch.randn(1, 3, 16, 16)
    weight = pipe.unet.up_blocks[0].resnets[1].conv2.weight
    weight.data = (weight.data * 256).round() / 64  # Sums of these are exact in any order.
    pipe.enable_fast_inference("int8")
    before = output(pipe, x, 5)
    weight.data.copy_(weight.data.flip(0))
    exact = pipe.unet(x, 5).sample
    assert (output(pipe, x, 5) - exact).norm() < 0.1 * (before - exact).norm()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2), ("int8", 3e-2)])
def test_gradients_reach_the_input_through_the_fast_path_and_leave_the_weights_alone(precision, tolerance):
    pipe, (x, direction) = small_pipeline(stock_unet(**WIDE)), torch.randn(2, 4, 3, 16, 16)
    (expected,) = torch.autograd.grad(pipe.denoiser()(x.requires_grad_(), 9).x0, x, direction)
    pipe.enable_fast_inference(precision)
    denoiser = pipe.denoiser()
    assert any(isinstance(layer, WinogradConv2d) for layer in denoiser.modules())
    denoiser(x, 9).x0.backward(direction)
    assert (x.grad - expected).norm() < tolerance * expected.norm()
    assert all(weight.grad is None for weight in pipe.unet.parameters())


def test_a_forward_derivative_of_winograd_is_not_zero():
    layer, (x, direction) = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 4, 64, 16, 16)
    _, found = torch.func.jvp(training_twin(layer), (x,), (direction,))
    torch.testing.assert_close(found, nn.functional.conv2d(direction, layer.weight, padding=1))
