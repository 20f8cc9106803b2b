"""The names to choose from, and the defaults that Python and the command line share."""

from typing import Literal

SamplerName = Literal["fast", "fitted", "ddim", "ancestral"]
LossName = Literal["simple", "weighted", "bound", "min_snr", "hybrid"]
PresetName = Literal["tiny", "small", "cifar10", "celebahq", "lsun", "finetune"]
OptimizerName = Literal["adam", "muon"]
ScheduleName = Literal["linear", "cosine", "quadratic"]
PredictionType = Literal["epsilon", "sample", "v_prediction", "mean"]
VarianceType = Literal["fixed_large", "fixed_small", "learned_log", "learned_range"]
BoundVariance = Literal["fixed_large", "fixed_small", "fitted"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
TrainingPrecision = Literal["auto", "fp32", "bf16", "fp16"]
CompileChoice = Literal["auto", "always", "never", "graphs"]
NoiseLevels = Literal["uniform", "normal"]
Symmetry = Literal["hflip", "vflip", "turns"]
Background = Literal["white", "black"]
Crop = Literal["center", "random"]
Kernel = Literal["bicubic", "box"]
SampleFormat = Literal["png", "tiff", "npz"]

MAX_CHANNELS = 32
# Of upscaling.
MAX_SAMPLES = 1000
MAX_FACTOR = 16

# The paper's schedule.
TIMESTEPS = 1000
BETA_START = 1e-4
BETA_END = 0.02

FAST_STEPS = 20
AUTOGUIDANCE_SCALE = 2.0
FITTED_STEPS = 10
BOUND_EVALUATIONS = 32
SNR_GAMMA = 5.0
REPAINT_JUMP = 5
CODEC_PSNR = 30.0
