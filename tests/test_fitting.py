import pytest
import torch
from diffusers import DiffusionPipeline, UniPCMultistepScheduler
from helpers import exact_pipeline, final_state, quiet, random_images, seed

from ddpm_hf import DDPMPaperPipeline


@pytest.fixture
def fitted(pipe):
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, clip_sample=False)
    pipe.fit_sampler([3, 4], seed())
    return pipe


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_fit_finds_the_exact_flow_of_a_gaussian(schedule):
    mean, std = 0.2, 0.3
    pipe, noise = exact_pipeline(mean, std, beta_schedule=schedule), torch.randn(8, 3, 8, 8, generator=seed(1))
    pipe.fit_sampler(4, seed())
    alpha_bar = pipe.process.alpha_bar[-1].item()
    exact = mean + std * (noise - alpha_bar**0.5 * mean) / (alpha_bar * std**2 + 1 - alpha_bar) ** 0.5
    pipe.unet.batches.clear()
    found = final_state(pipe, latents=noise, sampler="fitted")
    assert pipe.unet.batches == [8] * 4 and (found - exact).abs().max() < 0.01


@pytest.mark.slow
def test_fits_add_up_and_survive_stock_diffusers(fitted, tmp_path):
    fitted.fit_sampler(2, seed())
    fitted.save_pretrained(tmp_path / "ours")
    DiffusionPipeline.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "stock")
    loaded = quiet(DDPMPaperPipeline.from_pretrained(tmp_path / "stock"))
    for steps in (2, 3, 4):
        assert torch.equal(*(pipe(2, seed(), steps, "pt", sampler="fitted")[0] for pipe in (fitted, loaded)))


def test_a_fit_is_used_only_where_it_holds(fitted):
    image = random_images(1)[0]
    for misuse, message in [
        (lambda: fitted(num_inference_steps=5, sampler="fitted"), "only for 3 or 4 steps"),
        (lambda: fitted(timesteps="uniform", sampler="fitted"), "its own grid"),
        (lambda: fitted.shared_latent(image, [9], sampler="fitted"), "from pure noise"),
        (lambda: fitted.inpaint(image, image[..., 0], num_inference_steps=4, sampler="fitted"), "cannot go back"),
        (lambda: fitted.fit_sampler(26), "2 to 25"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    own, fitted.scheduler = fitted.scheduler, type(fitted.scheduler).from_config(fitted.scheduler.config, beta_end=0.3)
    with pytest.raises(ValueError, match="is not fitted"):
        fitted(sampler="fitted")
    fitted.scheduler = own
    fitted.unet.conv_out.weight.data.mul_(2)
    with pytest.raises(ValueError, match="fit-sampler"):
        fitted(sampler="fitted")


def test_a_model_that_cannot_follow_its_ode_is_refused(pipe):
    with pytest.raises(ValueError, match="too little trained"):
        pipe.fit_sampler(3)


def test_a_folder_that_cannot_be_made_is_refused_before_the_fit(cli_error, model, tmp_path, monkeypatch):
    monkeypatch.setattr(DDPMPaperPipeline, "fit_sampler", lambda *arguments: pytest.fail("The fit was started."))
    (tmp_path / "taken").touch()
    assert "taken" in cli_error("fit-sampler", model, "--output-dir", tmp_path / "taken")


@pytest.mark.slow
def test_the_command_fits_in_place(cli, cli_error, fitted, tmp_path):
    fitted.save_pretrained(tmp_path / "model")
    sample = ["sample", tmp_path / "model", "--sampler", "fitted", "--steps", 2, "--output-dir", tmp_path / "samples"]
    assert "fit-sampler" in cli_error(*sample)
    cli("fit-sampler", tmp_path / "model", "--steps", "2,3")
    cli(*sample)
    assert "give --sampler fitted" in cli_error(*sample, "--sampler", "fast")
    cli("fit-sampler", tmp_path / "model", "--steps", 2, "--seed", 1)
    assert "differ in fit" in cli_error(*sample)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "sampler"),
    [
        (["--steps", 3], "fitted"),
        (["--steps", 5], "fast"),
        ([], "fast"),
        (["--steps", 3, "--sampler", "fast"], "fast"),
        (["--steps", 3, "--grid", "uniform"], "fast"),
        (["--steps", 3, "--guide", "guide"], "fast"),
        (["--steps", 3, "--resolution", 12], "fast"),
    ],
)
def test_sample_takes_a_fit_wherever_it_holds(cli, fitted, tmp_path, monkeypatch, flags, sampler):
    monkeypatch.chdir(tmp_path)
    fitted.save_pretrained("model")
    fitted.save_pretrained("guide")
    cli("sample", "model", "--num-images", 1, *flags, "--output-dir", "default")
    cli("sample", "model", "--num-images", 1, *flags, "--sampler", sampler, "--output-dir", "named")
    for name in ("samples.json", "grid.png"):
        assert (tmp_path / "default" / name).read_bytes() == (tmp_path / "named" / name).read_bytes()


@pytest.fixture(scope="module")
def fitted_google(google):
    pipe = quiet(DDPMPaperPipeline(google.unet, type(google.scheduler).from_config(google.scheduler.config)))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("ddpm_hf.sampling.fitting.count_images", lambda shape: 4)
        monkeypatch.setattr("ddpm_hf.sampling.fitting.TEACHER_STEPS", 25)
        monkeypatch.setattr("ddpm_hf.sampling.grid_search.FEEDBACKS", [0.4])
        pipe.fit_sampler(6, seed())
    return pipe


@pytest.mark.slow
def test_the_papers_network_beats_unipc_on_unseen_noise_even_in_bf16(google, fitted_google):
    stock = quiet(DDPMPaperPipeline(google.unet, UniPCMultistepScheduler.from_config(google.scheduler.config)))
    converged = stock(2, seed(1), 30, "pt")[0]
    theirs = stock(2, seed(1), 6, "pt")[0]
    for precision in ("fp32", "bf16"):
        fitted_google.enable_fast_inference(precision)
        ours = fitted_google(2, seed(1), 6, "pt", sampler="fitted")[0]
        assert (ours - converged).norm() < 0.7 * (theirs - converged).norm()
