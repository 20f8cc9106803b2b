import math

import pytest
import torch
from diffusers import UNet2DModel
from helpers import SMALL, stock_unet

from ddpm_hf import PaperUNet


@pytest.mark.parametrize(
    ("preset", "count"), [("cifar10", 35_746_307), ("celebahq", 113_673_219), ("lsun", 113_673_219)]
)
def test_parameter_counts(preset, count):
    with torch.device("meta"):
        assert PaperUNet.from_preset(preset).num_parameters() == count
        assert PaperUNet().num_parameters() == 35_746_307


def test_the_papers_initialisation():
    for name, weight in PaperUNet(**SMALL | {"block_out_channels": (32, 64)}).state_dict().items():
        if name.endswith("bias"):
            assert not weight.any()
        elif any(last in name for last in ("conv2.", "to_out.", "conv_out.")):
            assert weight.abs().max() < 1e-5
        elif weight.ndim > 1:
            limit = math.sqrt(6 / (sum(weight.shape[:2]) * weight[0, 0].numel()))
            assert 0.95 * limit < weight.abs().max() <= limit


@pytest.mark.parametrize(("size", "channels"), [(28, 1), ((48, 80), 3), ((8, 16), 5)])
def test_any_shape(size, channels):
    x = torch.randn(1, channels, *((size, size) if isinstance(size, int) else size))
    assert PaperUNet.from_preset("tiny", size, in_channels=channels)(x, 3).sample.shape == x.shape


def test_an_impossible_size_is_refused_with_sizes_that_work():
    with pytest.raises(ValueError, match="24x24 or 32x32"):
        PaperUNet.from_preset("cifar10", 28)


def test_a_stock_network_at_its_own_defaults_stays_the_same_network(tmp_path):
    stock, x = stock_unet(), torch.randn(2, 3, 8, 8)
    stock.save_pretrained(tmp_path)
    rebuilt = PaperUNet.from_config(stock.config).eval()
    rebuilt.load_state_dict(stock.state_dict())
    for ours in (PaperUNet.from_stock(stock), PaperUNet.from_pretrained(tmp_path), rebuilt):
        assert type(ours) is PaperUNet and type(stock) is UNet2DModel
        assert torch.equal(ours(x, 7).sample, stock(x, 7).sample)


def test_an_old_config_that_lacks_keys_takes_the_stock_defaults():
    config = PaperUNet.from_config(SMALL | {"_class_name": "UNet2DModel"}).config
    assert (config.norm_eps, config.attention_head_dim, config.flip_sin_to_cos, config.dropout) == (1e-5, 8, True, 0)


def test_stock_rebuilds_our_network_from_its_config():
    ours, x = PaperUNet(**SMALL).eval(), torch.randn(1, 3, 8, 8)
    stock = UNet2DModel.from_config(ours.config).eval()
    ours.load_state_dict(stock.state_dict())
    assert torch.equal(ours(x, 7).sample, stock(x, 7).sample)
