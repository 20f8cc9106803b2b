"""Speed from outside: an engine makes a faster twin of a network, and leaves the network as it is."""

from ddpm_hf.fast.compiling import Compiled, compile_options, count_features_per_pixel, should_compile
from ddpm_hf.fast.engine import Engine

__all__ = ["Compiled", "Engine", "compile_options", "count_features_per_pixel", "should_compile"]
