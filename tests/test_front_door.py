"""What a newcomer meets first: --help, the errors in Python, and what a notebook shows."""

import base64
import io
import json
import logging
import re

import numpy as np
import pytest
from helpers import random_images
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import ddpm_hf
from ddpm_hf import UserError, figures
from ddpm_hf.cli import main
from ddpm_hf.config.commands import FIGURES
from ddpm_hf.config.spelling import naming_arguments
from ddpm_hf.jobs import ablation, figure


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_the_version_is_printed(capsys):
    assert printed(capsys, "--version") == f"ddpm-hf {ddpm_hf.__version__}\n"


def test_help_lists_the_figures_and_puts_common_flags_first(capsys):
    words = re.sub(r"\s", "", printed(capsys, "figure", "--help"))
    assert set(FIGURES) == set(figure.USES) and all(f"{name}:" in words for name in FIGURES)
    flags = re.findall(r"^  (--[\w-]+)", printed(capsys, "train", "--help"), re.MULTILINE)
    assert flags[:3] == ["--dataset", "--output-dir", "--resume"] and "--data-rules" in flags[15:]


def test_help_is_brief(capsys):
    assert printed(capsys, "--help").startswith("usage: ddpm-hf COMMAND ... [FLAGS]\n")
    text = " ".join(printed(capsys, "sample", "--help").split())
    assert text.startswith("usage: ddpm-hf sample MODEL [FLAGS] ")
    assert "(default: 0)" in text and "default: None" not in text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--datset", "--dataset"),
        ("--max_steps=3", "--max-steps"),
        ("--lr", "--learning-rate"),
        ("my-images", "--dataset"),
        ("--colour", None),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(cli_error, typed, meant):
    assert re.findall(r"perhaps ([\w-]+)", cli_error("train", typed)) == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"max_steps": 0}, "^max_steps: "),
        ({"snr_gamma": 3}, 'snr_gamma has no effect without loss="min_snr"'),
        ({"label_dropout": 0.5}, "without conditional=True"),
    ],
)
def test_an_error_in_python_names_the_argument(tmp_path, settings, wanted):
    with pytest.raises(UserError, match=wanted):
        ddpm_hf.train(random_images(4), output_dir=tmp_path, **settings)


def test_advice_in_python_names_the_argument(tmp_path, caplog):
    factory = logging.getLogRecordFactory()
    ddpm_hf.train(random_images(4), output_dir=tmp_path, max_minutes=1e-6, eval_every=0)
    assert "Stopped for max_minutes and saved at step 1. Add resume=True to continue." in caplog.text
    assert "just one step. Give a higher max_minutes." in caplog.text
    assert "--" not in caplog.text and logging.getLogRecordFactory() is factory


def test_a_prompt_and_a_bare_seed_are_explained(pipe):
    for prompt in ("a red shoe", ["a red shoe"]):
        with pytest.raises(UserError, match="no text prompt"):
            pipe(prompt)
    with pytest.raises(UserError, match=r"manual_seed\(7\)"):
        pipe(num_inference_steps=5, generator=7)


def test_paths_and_commands_in_an_error_stay_as_they_are():
    @naming_arguments
    def job(message, channels: int | None = None, resume: bool | None = None, init_from: str | None = None):
        raise UserError(message)

    kept = "See a--resume, models/--resume, --resume/b and `ddpm-hf train --resume`, or --other."
    for message, wanted in [
        (kept, kept),
        ("Add --resume, or run: ddpm-hf train --resume", "Add resume=True, or run: ddpm-hf train --resume"),
        ("Give --channels 3 to go on.", "Give channels=3 to go on."),
        ("Add --init-from org/my-ddpm.", 'Add init_from="org/my-ddpm".'),
        ("--resume: False before.", "resume: False before."),
    ]:
        with pytest.raises(UserError) as error:
            job(message)
        assert str(error.value) == wanted


def shown(thing):
    forms, _ = DisplayFormatter().format(thing)
    return forms


def test_a_notebook_shows_a_chart_as_a_picture(pipe):
    forms = shown(figures.schedule(pipe.process))
    assert len(forms["text/plain"]) < 100 and np.asarray(Image.open(io.BytesIO(forms["image/png"]))).std() > 10


def test_a_notebook_shows_a_panel_and_its_labels_stay_text(pipe):
    panel = pipe.forward_process(random_images(1)[0], [0, 5])._replace(row_labels=["<b>cat</b>"])
    html = shown(panel)["text/html"]
    pictures = [Image.open(io.BytesIO(base64.b64decode(code))) for code in re.findall(r'base64,([^"]+)', html)]
    assert np.array_equal(pictures, panel.images) and "&lt;b&gt;cat" in html and "<b>" not in html


def test_a_notebook_shows_scores_as_tables_and_no_training_image(pipe, extractor):
    bound = pipe.bits_per_dim(random_images(2))
    assert f">{bound.mean:.3f} ± " in shown(bound)["text/html"]
    quality = ddpm_hf.evaluate(random_images(12, number=1), random_images(24), extractor=extractor)
    html = shown(quality)["text/html"]
    assert f">{quality.report['kid']:.4g}" in html and "<img" not in html


@pytest.mark.slow
def test_the_ablation_gives_each_row_a_run_of_its_own(cli, dataset, extractor, tmp_path, monkeypatch):
    train = ablation.run_training

    def diverging_once(settings):
        if (settings.prediction_type, settings.loss) == ("mean", "simple"):
            raise FloatingPointError("The loss is not finite.")
        return train(settings)

    monkeypatch.setattr(ablation, "run_training", diverging_once)
    sizes = ["--max-steps", 2, "--num-train-timesteps", 30, "--num-images", 16]
    command = ["ablation", "--dataset", dataset, "--extractor", extractor, "--output-dir", tmp_path, *sizes]
    rows = json.loads(cli(*command, "--json"))["rows"]
    assert [row["paper_fid"] for row in rows] == [23.69, 13.22, None, None, 13.51, 3.17]
    assert [row["kid"] is None for row in rows] == [False, False, True, False, False, False]
    last = ddpm_hf.DDPMPaperPipeline.from_pretrained(tmp_path / "epsilon-simple-fixed_large")
    assert (last.process.prediction_type, last.process.variance_type) == ("epsilon", "fixed_large")
    assert rows[-1]["bits_per_dim"] == last.record.scores["likelihood"]["bits_per_dim"]

    monkeypatch.setattr(ablation, "ROWS", ablation.ROWS[2::3])
    _, unstable, again, _ = cli(*command).splitlines()
    assert unstable.split() == ["mean", "simple", "fixed_large", "unstable", "unstable"]
    assert again.split()[3] == f"{rows[-1]['bits_per_dim']:.2f}" and again.split()[-2:] == ["3.75", "3.17"]
