import diffusers
import numpy as np
import pytest
import torch
from helpers import exact_pipeline, final_state, random_images, seed, small_pipeline, stock_unet
from PIL import Image

NOISE = torch.randn(4, 3, 8, 8, generator=seed())


def flow_error(pipe, **options):
    """Against the closed-form solution of the probability-flow ODE for Gaussian data."""
    unet = pipe.unet
    top = unet.alpha_bar[-1]
    exact = unet.mean + unet.std * (NOISE - top.sqrt() * unet.mean) / (top * unet.std**2 + 1 - top).sqrt()
    return float((final_state(pipe, latents=NOISE, **options) - exact).square().mean().sqrt())


@pytest.mark.parametrize("schedule", ["linear", "cosine", "quadratic"])
def test_the_fast_sampler_converges_faster_than_ddim(schedule):
    pipe = exact_pipeline(0.2, 0.4, beta_schedule=schedule)
    fast = [flow_error(pipe, num_inference_steps=steps) for steps in (10, 20, 80)]
    assert fast[0] > fast[1] > fast[2] and fast[2] < 1e-3
    assert fast[1] < flow_error(pipe, num_inference_steps=20, sampler="ddim") / 4


@pytest.mark.parametrize("steps", [1, 2, 3, 20, 999])
def test_steps_are_network_evaluations(steps):
    pipe = exact_pipeline(0.0, 0.5)
    pipe(num_inference_steps=steps)
    assert len(pipe.unet.batches) == steps


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("steps", [5, 10, 20])
def test_few_steps_stay_clean_for_a_poor_model(schedule, steps):
    pipe = exact_pipeline(0.5, 0.05, beta_schedule=schedule, clip_sample=True)
    # An error in ε, which x̂_0 amplifies hundreds of times near T.
    pipe.unet.register_forward_hook(lambda _, __, output: type(output)(0.97 * output.sample))
    x = final_state(pipe, latents=NOISE, num_inference_steps=steps)
    assert (x - 0.5).abs().mean() < 0.1


def test_the_fast_sampler_recovers_from_a_network_that_is_blind_to_the_mean(caplog):
    """As a barely trained one is, behind its GroupNorm. The ODE turns that into black and white images."""
    pipe = exact_pipeline(0.0, 0.3, clip_sample=True)
    pipe.unet.register_forward_hook(lambda _, given, out: type(out)(out.sample - blind_spot(given, out.sample)))
    noise = torch.randn(32, 3, 8, 8, generator=seed())
    noise += 0.06 - noise.mean((1, 2, 3), keepdim=True)
    fast, ode = (final_state(pipe, latents=noise, num_inference_steps=20, sampler=name) for name in ("fast", "ddim"))
    assert fast.mean().abs() < ode.mean() / 3
    assert caplog.text.count("fast takes DDIM's steps") == 1
    torch.testing.assert_close(final_state(pipe, latents=noise[5:6], num_inference_steps=20), fast[5:6])


def blind_spot(given, noise):
    return noise.mean((1, 2, 3), keepdim=True) * (given[1] > 600)


@pytest.mark.parametrize("eta", [0.0, 0.5, 1.0])
def test_ddim_agrees_with_stock(eta):
    pipe = small_pipeline(clip_sample=False)
    options = {"latents": NOISE, "output_type": "pt", "eta": eta}
    ours = final_state(pipe, generator=seed(), sampler="ddim", timesteps=[39, 29, 19, 9], **options)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    torch.testing.assert_close(
        ours, final_state(pipe, generator=seed(), num_inference_steps=4, **options), rtol=1e-3, atol=1e-2
    )


def test_ddim_with_eta_one_is_the_ancestral_chain():
    pipe = small_pipeline(variance_type="fixed_small")
    ddim = pipe(2, seed(), 40, "pt", sampler="ddim", eta=1.0).images
    torch.testing.assert_close(ddim, pipe(2, seed(), None, "pt").images)


@pytest.mark.parametrize("name", ["UniPCMultistep", "EulerDiscrete", "DPMSolverMultistep", "HeunDiscrete", "DDIM"])
def test_stock_schedulers_are_honoured_and_scaled_rightly(name):
    pipe = exact_pipeline(0.2, 0.4)
    ours = flow_error(pipe, num_inference_steps=100)
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)
    pipe.scheduler = scheduler
    # Heun evaluates between the timesteps, which the exact denoiser's table must round.
    pipe.unet.register_forward_pre_hook(lambda _, given: (given[0], torch.as_tensor(given[1]).round().long()))
    assert ours != flow_error(pipe, num_inference_steps=100, generator=seed()) < 0.03


@pytest.mark.parametrize("sampler", ["ancestral", "fast"])
def test_a_generator_for_each_image_frees_it_from_its_batch(pipe, sampler):
    together = pipe(generator=[seed(i) for i in range(3)], num_inference_steps=5, output_type="pt", sampler=sampler)
    alone = pipe(1, seed(2), 5, "pt", sampler=sampler)
    torch.testing.assert_close(together.images[2:], alone.images, atol=1e-4, rtol=0)


def test_a_callback_sees_each_step_and_can_change_the_state(pipe):
    seen = []

    def callback(_, step, timestep, tensors):
        seen.append((step, timestep))
        return {"latents": tensors["latents"] * 0}

    assert (pipe(output_type="pt", timesteps=[39, 20, 3], callback_on_step_end=callback).images == 0.5).all()
    assert seen == [(0, 39), (1, 20), (2, 3)]


def test_a_swapped_in_ddpm_scheduler_runs_the_whole_chain():
    pipe = exact_pipeline(0.0, 0.5)
    pipe.scheduler = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
    pipe()
    assert len(pipe.unet.batches) == 1000


def test_cpu_offload(pipe):
    expected = pipe(1, seed(), 3, "pt").images
    pipe.enable_model_cpu_offload(device="cpu")
    torch.testing.assert_close(pipe(1, seed(), 3, "pt").images, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"num_inference_steps": 0},
        {"num_inference_steps": 41},
        {"batch_size": 0},
        {"sampler": "euler"},
        {"sampler": "fast", "eta": 0.5},
        {"timesteps": "cubic"},
        {"timesteps": [40, 3]},
        {"timesteps": [39, 3], "num_inference_steps": 5},
        {"latents": torch.zeros(1, 3, 4, 4)},
        {"output_type": "jpeg"},
        {"batch_size": 3, "generator": [seed(), seed()]},
        {"class_labels": 1},
        {"guidance_scale": 2.0},
    ],
    ids="-".join,
)
def test_mistakes_are_refused(pipe, options):
    with pytest.raises(ValueError):
        pipe(**options)


def test_guidance_mixes_the_two_predictions():
    unet = stock_unet(num_class_embeds=3)
    unet.register_to_config(_class_names=["cat", "dog"])
    pipe = small_pipeline(unet)
    with torch.no_grad():
        dog, free = (unet(NOISE, 5, torch.full((4,), label)).sample for label in (1, 2))
    for label in ("dog", 1, "1", [1] * 4):
        chain = pipe.chain(4, class_labels=label, guidance_scale=3.0)
        expected = pipe.process.predict(free + 3 * (dog - free), NOISE, 6, clip=False).x0
        for t in (6, torch.full((4,), 6)):
            torch.testing.assert_close(chain.denoiser(NOISE, t, chain.condition).x0, expected)
    assert pipe.chain(2).condition.inputs["class_labels"].tolist() == [2, 2]
    unguided = pipe.denoiser()(NOISE, 6, pipe.chain(4).condition).x0
    torch.testing.assert_close(unguided, pipe.process.predict(free, NOISE, 6, clip=False).x0)
    with pytest.raises(ValueError, match="cat, dog"):
        pipe(class_labels="bird")


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.astype(np.float32), lambda m: Image.fromarray(m).convert("RGB")]
)
def test_inpainting_keeps_pixels_exactly(pipe, form):
    image, mask = random_images(1)[0], np.arange(64).reshape(8, 8) % 3 == 0
    for result in pipe.inpaint(Image.fromarray(image), form(mask), 2, seed(), 6, jump_length=2, resamples=2).images:
        assert np.array_equal(np.asarray(result)[~mask], image[~mask])
        assert (np.asarray(result)[mask] != image[mask]).mean() > 0.9


@pytest.mark.parametrize("options", [{}, {"sampler": "ancestral"}, {"eta": 0.5, "jump_length": 3, "resamples": 4}])
def test_the_painted_part_agrees_with_the_rest(options):
    """The data are flat images of a random shade, so the right answer is the shade of the kept pixels."""
    pipe = exact_pipeline(0.0, 0.0)

    def shade(unet, given):
        alpha_bar, mean = unet.alpha_bar[given[1]], given[0].mean((1, 2, 3), keepdim=True)
        unet.mean = 0.25 * alpha_bar.sqrt() * mean / (0.25 * alpha_bar + (1 - alpha_bar) / 192)

    pipe.unet.register_forward_pre_hook(shade)
    image, mask = np.full((8, 8, 3), 200, np.uint8), np.arange(64).reshape(8, 8) >= 8
    painted = pipe.inpaint(image, mask, 16, seed(), 20, "np", **options).images
    assert np.abs(painted[:, mask] * 255 - 200).mean() < 1
    steps = 18 * 4 + 2 if "resamples" in options else 20
    assert len(pipe.unet.batches) == 2 * steps


def test_the_forward_panel_follows_the_marginals():
    pipe = small_pipeline(stock_unet(sample_size=64), num_train_timesteps=1000, beta_start=1e-4, beta_end=0.02)
    image = np.full((64, 64, 3), 128, np.uint8)
    clean, *noisy = pipe.forward_process(image, [0, 10, 50], seed()).images
    assert np.array_equal(clean, image)
    expected = 127.5 * (1 - pipe.scheduler.alphas_cumprod[[9, 49]]).sqrt()
    assert [np.std(picture) for picture in noisy] == pytest.approx(expected.tolist(), rel=0.03)


def test_the_progressive_panel_ends_at_the_sample(pipe):
    panel = pipe.progressive(2, 4, seed())
    assert panel.column_labels == ["t = 40", "t = 27", "t = 14", "t = 1"]
    assert [panel.rows[1][-1], panel.rows[3][-1]] == pipe(2, seed()).images


def test_variations_share_more_the_less_noise_is_added():
    pipe, image = exact_pipeline(0.0, 0.4), random_images(1)[0]
    panel = pipe.shared_latent(image, [1000, 100, 0], 6, seed(), num_inference_steps=20)
    spreads = [np.std(np.stack(row).astype(float), axis=0).mean() for row in panel.rows]
    assert spreads[0] > spreads[1] > spreads[2] == 0
    assert np.array_equal(panel.rows[2][0], image)


def test_interpolation_holds_the_noise_fixed_along_a_row():
    """The exact denoiser is linear, so with shared noise the middle image is the mean of the ends."""
    first, second = random_images(2) // 4 + 96
    panel = exact_pipeline(0.0, 0.15).interpolate(first, second, [0, 200], 3, seed(), num_inference_steps=10)
    assert np.array_equal(panel.rows[0][0], first) and np.array_equal(panel.rows[0][2], second)
    left, middle, right = np.stack(panel.rows[1]).astype(float)
    assert np.abs(middle - (left + right) / 2).max() <= 1 < np.abs(left - right).max()
