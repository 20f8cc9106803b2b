"""The paper's network: `UNet2DModel` with the paper's defaults, initialisation and presets."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any, Self

from diffusers import ModelMixin, UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

from ddpm_hf.config.presets import NETWORKS
from ddpm_hf.errors import UserError
from ddpm_hf.images import Shape
from ddpm_hf.storage.stock import INPUT_KEY, SIZE_KEY, StockTwin, with_stock_defaults

ATTENTION_SIDE = 16


def preset_config(name: str, sample_size: int | tuple[int, int] | None = None) -> dict[str, Any]:
    """The `UNet2DModel` arguments of a preset, for images of `sample_size` (height, width)."""
    if name not in NETWORKS:
        raise UserError(f"Unknown preset {name!r}. Use one of {', '.join(NETWORKS)}.")
    network = NETWORKS[name]
    sample_size = sample_size or network.side
    height, width = _sides(sample_size)
    widths = list(network.widths)
    side = math.sqrt(height * width)
    if network.paper:
        attention = min(range(len(widths)), key=lambda level: abs(math.log(side / 2**level / ATTENTION_SIDE)))
    else:  # Ours attend only in the middle, and add levels to keep that cheap on large images.
        attention = None
        while side / 2 ** (len(widths) - 1) > ATTENTION_SIDE * math.sqrt(2):
            widths.append(widths[-1])
    kinds = ["Attn" if level == attention else "" for level in range(len(widths))]
    return {
        "sample_size": _sample_size(height, width),
        "block_out_channels": tuple(widths),
        "down_block_types": tuple(f"{kind}DownBlock2D" for kind in kinds),
        "up_block_types": tuple(f"{kind}UpBlock2D" for kind in reversed(kinds)),
        "layers_per_block": network.blocks,
        "norm_num_groups": network.groups,
        "dropout": network.dropout,
        "resnet_time_scale_shift": "default" if network.paper else "scale_shift",
    }


def _sample_size(height: int, width: int) -> int | tuple[int, int]:
    return height if height == width else (height, width)


def _sides(sample_size: int | tuple[int, int]) -> tuple[int, int]:
    return (sample_size, sample_size) if isinstance(sample_size, int) else (sample_size[0], sample_size[1])


_DEFAULTS = preset_config("cifar10") | {
    "norm_eps": 1e-6,
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
}
_STOCK = inspect.signature(UNet2DModel.__init__)
_SIGNATURE = _STOCK.replace(
    parameters=[p.replace(default=_DEFAULTS.get(name, p.default)) for name, p in _STOCK.parameters.items()]
)


# diffusers looks for the name ModelMixin in a component's module to learn how to load it.
class PaperUNet(StockTwin, UNet2DModel, ModelMixin):
    """Takes every argument of `UNet2DModel`. With none, it is the paper's CIFAR-10 network.

    Examples:
        >>> unet = PaperUNet.from_preset("tiny", sample_size=32)
        >>> unet(torch.randn(1, 3, 32, 32), 499).sample
    """

    stock_class = UNet2DModel

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _SIGNATURE.bind(self, *args, **kwargs)
        given.arguments.setdefault("out_channels", given.arguments.get("in_channels", 3))
        given.apply_defaults()
        config = {name: value for name, value in given.arguments.items() if name != "self"}
        if config["sample_size"] is not None:
            check_size(*_sides(config["sample_size"]), size_multiple(config))
        super().__init__(**config)
        self._initialize()

    # diffusers reads the signature to learn which config keys to pass.
    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    @classmethod
    def from_preset(cls, name: str, sample_size: int | tuple[int, int] | None = None, **overrides: Any) -> Self:
        """A new network of a named size.

        Args:
            name: the paper's `cifar10`, `celebahq` or `lsun`, or our `tiny` or `small`.
            sample_size: a side, or the height and the width. By default the preset's.
            overrides: any argument of `UNet2DModel`.

        Returns:
            The network, with the paper's initialisation.

        Examples:
            >>> PaperUNet.from_preset("tiny", sample_size=(16, 24), in_channels=1)
        """
        return cls(**preset_config(name, sample_size) | overrides)

    @classmethod
    def from_stock(cls, unet: UNet2DModel) -> Self:
        """A `PaperUNet` that shares the layers of `unet`, which keeps its own class."""
        if size := unet.config.sample_size:
            check_size(*_sides(size), size_multiple(unet.config))
        twin = copy.copy(unet)
        twin.__class__ = cls
        twin.register_to_config(_use_default_values=[])
        return twin

    def view_as_diffusers_model(self) -> UNet2DModel:
        """Return a `UNet2DModel` that shares every attribute with this network, hooks included."""
        view = object.__new__(UNet2DModel)
        view.__dict__ = self.__dict__
        return view

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        unet, report = super().from_pretrained(*args, **kwargs | {"output_loading_info": True})
        require_weights(report["missing_keys"])
        return (unet, report) if kwargs.get("output_loading_info") else unet

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().extract_init_dict(with_stock_defaults(config_dict, cls), **kwargs)

    def _initialize(self) -> None:
        """Fan-average uniform weights and zero biases. Each residual branch, and the output, starts near zero."""
        last = {self.conv_out}
        last |= {block.conv2 for block in self.modules() if isinstance(block, ResnetBlock2D)}
        last |= {block.to_out[0] for block in self.modules() if isinstance(block, Attention)}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight, gain=1e-5 if layer in last else 1.0)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


def size_multiple(config: Mapping[str, Any]) -> int:
    """What the sides of a U-Net's images must be multiples of."""
    return 2 ** (len(config.get("block_out_channels", [0])) - 1)


def check_size(height: int, width: int, multiple: int) -> None:
    if height % multiple or width % multiple:
        below = [max(side // multiple, 1) * multiple for side in (height, width)]
        above = [math.ceil(side / multiple) * multiple for side in (height, width)]
        raise UserError(
            f"This network needs sides that are multiples of {multiple}, and the images are {height}x{width}. "
            f"A resolution of {below[0]}x{below[1]} or {above[0]}x{above[1]} would work."
        )


def shape_config(shape: Shape, input_channels: int = 0) -> dict[str, Any]:
    """The entries of a network's config that `image_shape` reads, where it also sees an input of so many channels."""
    channels, height, width = shape
    size = _sample_size(height, width)
    if not input_channels:
        return {"in_channels": channels, "sample_size": size}
    # With a size, stock pipelines would draw noise for the input too, and for grey images would not even fail.
    return {"in_channels": channels + input_channels, "sample_size": None, SIZE_KEY: size}


def image_shape(config: Mapping[str, Any]) -> Shape:
    """Of the images that the network with this `config` draws."""
    size = config.get("sample_size") or config.get(SIZE_KEY)
    if size is None:
        raise UserError("The network has no sample_size. Set it with unet.register_to_config(sample_size=...).")
    return (config["in_channels"] - (config.get(INPUT_KEY) or {}).get("channels", 0), *_sides(size))


def require_weights(missing: list[str]) -> None:
    """diffusers only warns of weights that a file lacks."""
    if missing:
        raise UserError(f"The model's file lacks {len(missing)} weight(s), such as {min(missing)}. Fetch it again.")
