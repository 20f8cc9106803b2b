import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from ddpm_hf.gaussian import Gaussian

BINS = torch.arange(256, dtype=torch.float64) / 127.5 - 1
means, variances = st.floats(-2, 2), st.floats(1e-6, 10)


def gaussian(mean, variance, dtype=torch.float64):
    return Gaussian(torch.tensor(mean, dtype=dtype), torch.tensor(variance, dtype=dtype))


@given(means, variances, means, variances)
def test_kl_agrees_with_torch(m1, v1, m2, v2):
    p, q = gaussian(m1, v1), gaussian(m2, v2)
    expected = kl_divergence(Normal(p.mean, p.variance.sqrt()), Normal(q.mean, q.variance.sqrt()))
    torch.testing.assert_close(p.kl(q), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-5)])
@pytest.mark.parametrize(
    ("byte", "mean", "expected"),
    [
        (128, 0, -1.033093117),
        (128, 0.02, -3.068840345),
        (0, -0.99, -1.583681548),
        (255, 1.05, -1.4184e-13),
        (128, 0.2, -342.7359882),
        (255, 0.8, -356.7157785),
    ],
)
def test_decoder_reference_values(byte, mean, expected, dtype, tolerance):
    value = gaussian(mean, 5.4531876613e-5, dtype).discretized_log_prob(BINS[byte].to(dtype))
    assert float(value) == pytest.approx(expected, rel=1e-4 if abs(expected) < 1e-9 else tolerance, abs=0)


@given(means, variances)
def test_the_bins_sum_to_one(mean, variance):
    assert float(gaussian(mean, variance).discretized_log_prob(BINS).logsumexp(0)) == pytest.approx(0, abs=1e-9)


def test_the_mass_approaches_the_density_times_the_bin_width():
    def gap(std):
        mass = gaussian(0.1, std**2).discretized_log_prob(BINS[1:-1])
        return float((mass - Normal(0.1, std).log_prob(BINS[1:-1]) - math.log(2 / 255)).abs().max())

    assert gap(0.03) > gap(0.1) > gap(0.3) > gap(1.0)
    assert gap(1.0) < 1e-5


def test_gradients_are_finite_far_in_the_tails():
    mean = torch.linspace(-8, 8, 256, requires_grad=True)
    Gaussian(mean, torch.tensor(5e-5)).discretized_log_prob(BINS.float().flip(0)).sum().backward()
    assert mean.grad.isfinite().all()
