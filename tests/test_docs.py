"""The docs' snippets, the docstrings' examples and the tutorial run, and the names that they cite exist."""

import doctest
import inspect
import pkgutil
import re
import shlex

import nbformat
import numpy as np
import pytest
import yaml
from helpers import ROOT, small_pipeline, stock_unet, write_images
from nbclient import NotebookClient
from PIL import Image

import ddpm_hf
from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.cli.main import parse
from ddpm_hf.config.documenting import descriptions

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = ROOT / "docs" / "api"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ddpm-hf ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_names_and_flags_exist(page):
    text = page.read_text("utf-8")
    assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!http|#)([^)#]+)", text))
    assert all(pkgutil.resolve_name(name) for name in re.findall(r"`(ddpm_hf\.[\w.]+)`", text))
    assert all(parse(command) for command in commands(page))


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the files that the docs name."""
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, ["photo.png", "other.png", *(f"my-images/{i}.png" for i in range(120))])
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")


@pytest.fixture
def run_snippet(workspace, hub, extractor):
    """Small models stand in for the folders and repositories that the snippets load."""
    unet = stock_unet(num_class_embeds=3)
    unet.register_to_config(_class_names=["Bag", "Sneaker"])
    schedule = {"num_train_timesteps": 1000, "beta_start": 1e-4, "beta_end": 0.02}
    small_pipeline(unet, **schedule).save_pretrained("runs/clothes")
    for folder in ("runs/demo", "runs/mine", "google/ddpm-cifar10-32", "org/my-ddpm"):
        # Clipping would show that the weights are random, and no sampler could be fitted.
        small_pipeline(**schedule, clip_sample=False).save_pretrained(folder)

    def run(snippet, names):
        exec(snippet.replace("max_steps=2000", "max_steps=2").replace("facebook/dinov2-small", str(extractor)), names)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, run_snippet):
    names = {}
    for snippet in blocks(page, "python"):
        run_snippet(snippet, names)
    # Each page's snippets leave a pipeline or a scheduler that describes a whole diffusion.
    scheduler = names["pipe"].scheduler if "pipe" in names else names["scheduler"]
    assert len(scheduler.alphas_cumprod) == 1000 and scheduler.alphas_cumprod[-1] < 1e-3


@pytest.mark.slow
def test_the_how_to_ends_in_a_published_model(cli, workspace, hub, extractor):
    quick = {"train": ["--max-steps", 2], "evaluate": ["--num-images", 12, "--extractor", extractor]}
    small_pipeline().save_pretrained("google/ddpm-cifar10-32")
    for command in commands(ROOT / "docs" / "how-to.md"):
        cli(*command, *quick.get(command[0], []))
    card = hub.files("org/my-ddpm")["README.md"].decode()
    assert "KID" in card and "Bits/dim" in card and "(held-out)" in card
    assert "samples.png" in hub.files("org/my-ddpm") and "Each was compared with the 114 training images" in card
    assert DDPMPaperPipeline.from_pretrained("runs/mine").record.weights in card


def in_the_reference():
    """By dotted name. Of the classes' members, the pipeline's methods count as names of their own."""
    found = {}
    for page in API.glob("*.md"):
        for name, options in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", page.read_text("utf-8"), re.MULTILINE):
            thing = pkgutil.resolve_name(name)
            members = (yaml.safe_load(options) or {}).get("options", {}).get("members") or []
            members = {f"{name}.{member}": getattr(thing, member) for member in members if member != "betas"}
            if inspect.ismodule(thing):
                found |= {key: member for key, member in members.items() if inspect.isclass(member)}
                continue
            found[name] = thing
            if thing is DDPMPaperPipeline:
                found |= {key: member for key, member in members.items() if callable(member)}
    return dict(sorted(found.items()))


def example_of(thing):
    return "".join(example.source for example in doctest.DocTestParser().get_examples(inspect.getdoc(thing)))


def test_the_reference_has_each_name_with_its_arguments_result_and_example():
    names = in_the_reference()
    assert {f"ddpm_hf.{name}" for name in ddpm_hf.__all__} <= set(names)
    assert [name for name, thing in names.items() if not example_of(thing)] == []
    for name, function in names.items():
        if not inspect.isclass(function):
            signature = inspect.signature(function)
            assert set(signature.parameters) - {"self"} == set(descriptions(function)), name
            assert signature.return_annotation is None or "Returns:" in function.__doc__, name


@pytest.mark.slow
def test_the_docstrings_examples_run(run_snippet):
    for name, thing in in_the_reference().items():
        print(name)  # It is shown if the example fails.
        names = {}
        run_snippet(blocks(API / "README.md", "python")[0], names)
        run_snippet(example_of(thing), names)
    assert Image.open("larger.png").size == (32, 32) and Image.open("chain.gif").n_frames > 1


def test_the_tutorials_stored_outputs_are_short():
    cells = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4).cells
    texts = ["".join(output.get("text", "") for output in cell.get("outputs", [])) for cell in cells]
    assert 0 < max(len(text.splitlines()) for text in texts) < 20


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path):
    """With a shorter run and a shorter chain for the images."""
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("max_steps=700", "max_steps=4, num_train_timesteps=500")
        cell.source = cell.source.replace("batch_size=3", "batch_size=1").replace("clothes[:3]", "clothes[:2]")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    text = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    kl, weighted = re.findall(r"KL ([\d.]+), weighted error ([\d.]+)", text)[0]
    assert float(kl) == pytest.approx(float(weighted), rel=0.01) and "The sum is 1.0000" in text and "40 bytes" in text
