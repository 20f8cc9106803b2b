import re
import shlex
import shutil

import pytest
import torch
from diffusers import UNet2DModel
from helpers import TRAIN, WITHOUT_US, python, quiet, small_pipeline, stock_unet
from huggingface_hub import ModelCard
from loopback_hub import READ_TOKEN, TOKEN, Handler
from markdown_it import MarkdownIt

from ddpm_hf import DDPMPaperPipeline
from ddpm_hf.hub import write_card

WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
HALF = "unet/diffusion_pytorch_model.fp16.safetensors"
PUBLISHED = {
    "README.md",
    "pipeline.py",
    "model_index.json",
    "scheduler/scheduler_config.json",
    "unet/config.json",
    WEIGHTS,
}


def card(hub, repo="org/model"):
    return ModelCard(hub.files(repo)["README.md"].decode())


def test_training_publishes_one_private_commit_with_nothing_else_in_it(cli, hub, dataset, tmp_path):
    cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path / "run", "--push-to-hub", "org/model")
    files = hub.files("org/model")
    assert set(files) == PUBLISHED | {"samples.png", "loss.png"} and files[WEIGHTS] in hub.blobs.values()
    assert hub.repos["org/model"]["private"] and len(hub.repos["org/model"]["commits"]) == 2
    for secret in (tmp_path, dataset.parent, TOKEN):
        assert not any(str(secret).encode() in content for content in files.values())
    assert "114 images of a local dataset for 2 steps" in card(hub).text


def test_saving_with_a_push_leaves_the_folder_out(hub, pipe, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    pipe.save_pretrained(tmp_path, push_to_hub=True, repo_id="org/model", private=False, allow_unchecked=True)
    assert set(hub.files("org/model")) == PUBLISHED and not hub.repos["org/model"]["private"]
    assert (tmp_path / "README.md").read_text() == "mine"
    with pytest.raises(ValueError, match="is public"):
        pipe.push_to_hub("org/model", private=True)


def test_a_later_push_keeps_the_users_words_and_drops_what_is_stale(cli, hub, model, dataset, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    cli("likelihood", folder, "--dataset", dataset, "--max-images", 2)
    cli("push", folder, "org/model", "--variant", "fp16")
    assert [result.metric_type for result in card(hub).data.eval_results] == ["bits_per_dim"]
    edited = card(hub)
    edited.data.license, edited.text = "mit", f"Above ü.\n{edited.text}\nBelow \\1."
    hub.commit("org/model", hub.files("org/model") | {"README.md": str(edited).encode()})
    pipe = quiet(DDPMPaperPipeline.from_pretrained(folder))
    pipe.unet.conv_out.bias.data += 1
    pipe.push_to_hub("org/model")
    later = card(hub)
    assert later.text.startswith("Above ü.") and later.text.endswith("Below \\1.") and later.data.license == "mit"
    assert later.text.count("ddpm_hf:start") == 1 and "Nothing has been measured" in later.text
    assert later.data.eval_results is None and HALF not in hub.files("org/model")


def test_pushing_without_the_record_keeps_the_card(hub, pipe, model):
    pipe.push_to_hub("org/model")
    text = hub.files("org/model")["README.md"].replace(b"facts= ", b"facts=quality ")
    hub.commit(
        "org/model",
        {name: data for name, data in hub.files("org/model").items() if name != "samples.png"} | {"README.md": text},
    )
    DDPMPaperPipeline.from_pretrained(model).push_to_hub("org/model", variant="fp16")
    assert hub.files("org/model")["README.md"] == text and "samples.png" not in hub.files("org/model")


def test_a_dropped_connection_gets_a_short_error(cli_error, hub, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(Handler, "do_POST", lambda _: None)
    assert "connection" in cli_error(
        *TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--push-to-hub", "org/model"
    )


def test_adding_a_variant_keeps_the_full_weights(hub, pipe):
    pipe.push_to_hub("org/model")
    full = hub.files("org/model")[WEIGHTS]
    pipe.unet.half().float()
    pipe.push_to_hub("org/model", variant="fp16")
    assert hub.files("org/model")[WEIGHTS] == full and HALF in hub.files("org/model")


def test_a_refused_token_stops_training_before_it_starts(cli_error, hub, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf auth login" in cli_error(
        *TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--push-to-hub", "org/model"
    )
    assert not (tmp_path / "log.jsonl").exists()


@pytest.mark.slow
def test_a_failed_upload_gives_the_command_that_retries_it(cli, cli_error, hub, dataset, tmp_path):
    hub.broken = True
    message = cli_error(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path / "my run", "--push-to-hub", "org/model")
    hub.broken = False
    cli(*shlex.split(message.partition("ddpm-hf ")[2]))
    assert WEIGHTS in hub.files("org/model")


def test_class_names_stay_text(tmp_path):
    names = ["<script>x</script>", "[a](https://example.com)", "*b* | `c`", "<!-- ddpm_hf:end -->", "_d_\n# e"]
    unet = stock_unet(num_class_embeds=6)
    unet.register_to_config(_class_names=names)
    pipe = small_pipeline(unet)
    write_card(pipe, pipe.record, tmp_path, "org/model")
    text = ModelCard.load(tmp_path / "README.md").text
    (line,) = [token for token in MarkdownIt().parse(text) if token.content.startswith("Classes")]
    assert [child.type for child in line.children] == ["text"]
    assert all(" ".join(name.split()) in line.children[0].content for name in names)
    assert "from ddpm_hf import DDPMPaperPipeline" in text


@pytest.mark.slow
def test_a_fresh_process_loads_it_in_every_way(hub, pipe):
    url = pipe.push_to_hub("org/model", variant="fp16")
    snippet = re.search(r"```python\n(.*?)```", card(hub).text, re.DOTALL)[1]
    python("-c", f"{WITHOUT_US}{snippet}assert image.size == (8, 8)", env=hub.env)
    bias = float(pipe.unet.conv_out.bias.data[0])
    pipe.unet.conv_out.bias.data += 1
    pipe.push_to_hub("org/model", variant="fp16")
    script = f"""
import torch
from diffusers import DiffusionPipeline
remote = DiffusionPipeline.from_pretrained("org/model", custom_pipeline="org/model", trust_remote_code=True)
from ddpm_hf import DDPMPaperPipeline, DDPMPaperScheduler, PaperUNet
old = DDPMPaperPipeline.from_pretrained("org/model", revision="{url.rpartition("/")[2]}")
half = DDPMPaperPipeline.from_pretrained("org/model", variant="fp16", dtype=torch.float16)
for pipe, bias in ((remote, {bias + 1}), (old, {bias}), (half, {bias + 1})):
    assert (type(pipe), type(pipe.unet), type(pipe.scheduler)) == (DDPMPaperPipeline, PaperUNet, DDPMPaperScheduler)
    assert abs(pipe.unet.conv_out.bias[0] - bias) < 1e-3
    assert pipe(num_inference_steps=2).images[0].size == (8, 8)
"""
    python("-c", script, env=hub.env)


def test_a_token_that_can_only_read_stops_training_before_it_starts(cli_error, hub, dataset, tmp_path, monkeypatch):
    hub.create("org/model", private=True)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    command = [*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--push-to-hub", "org/model"]
    assert "write token" in cli_error(*command)
    assert not (tmp_path / "log.jsonl").exists()


@pytest.mark.slow
def test_a_busy_hub_is_tried_again(cli, hub, dataset, tmp_path):
    hub.busy = {"/repos/create": 503, "/commit/": 429}
    cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path, "--push-to-hub", "org/model")
    assert WEIGHTS in hub.files("org/model") and not hub.busy


@pytest.mark.slow
@pytest.mark.parametrize("scored", [False, True])
def test_a_card_with_a_model_name_keeps_it(cli, hub, model, dataset, tmp_path, scored):
    folder = shutil.copytree(model, tmp_path / "model")
    if scored:
        cli("likelihood", folder, "--dataset", dataset, "--max-images", 2)
    hub.create("org/model", private=True)
    hub.commit("org/model", {"README.md": b"---\nmodel_name: Mine\n---\nMy words."})
    cli("push", folder, "org/model")
    assert card(hub).data.model_name == "Mine" and card(hub).text.startswith("My words.")


def test_a_card_whose_metadata_is_broken_is_named(cli_error, hub, model):
    hub.create("org/model", private=True)
    hub.commit("org/model", {"README.md": b"---\ntags: [a\n---\nMy words."})
    assert "README.md" in cli_error("push", model, "org/model")


def test_old_flat_weights_go_and_the_users_pictures_stay(hub, pipe):
    flat = [
        "diffusion_pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "config.json",
        "scheduler_config.json",
    ]
    hub.create("org/model", private=True)
    hub.commit("org/model", dict.fromkeys([*flat, "model_index.json", "loss.png", "notes.txt"], b"old"))
    pipe.push_to_hub("org/model")
    assert set(hub.files("org/model")) == PUBLISHED | {"loss.png", "notes.txt"}


def test_a_new_schedule_takes_the_scores_off_the_card(cli, hub, model, dataset, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    cli("likelihood", folder, "--dataset", dataset, "--max-images", 2)
    cli("push", folder, "org/model")
    pipe = DDPMPaperPipeline.from_pretrained(folder)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, beta_end=0.3)
    pipe.push_to_hub("org/model")
    assert "Nothing has been measured" in card(hub).text


def test_a_network_from_a_folder_does_not_publish_its_path(hub, pipe, model):
    pipe.unet = UNet2DModel.from_pretrained(model / "unet")
    pipe.push_to_hub("org/model")
    assert not any(str(model).encode() in content for content in hub.files("org/model").values())


def test_a_config_of_the_users_stays(hub, pipe):
    pipe.push_to_hub("org/model")
    hub.commit("org/model", hub.files("org/model") | {"config.json": b"mine"})
    pipe.push_to_hub("org/model")
    assert hub.files("org/model")["config.json"] == b"mine"


@pytest.mark.slow
def test_a_finished_run_is_published_with_its_fits(cli, hub, run):
    cli("fit-variance", run)
    cli("train", "--output-dir", run, "--resume", "--push-to-hub", "org/model")
    assert b"_fitted_variance" in hub.files("org/model")["scheduler/scheduler_config.json"]


def test_a_mistyped_folder_is_named_as_one(cli_error, hub, tmp_path):
    assert "runs/mien is not a folder here" in cli_error("sample", "runs/mien", "--output-dir", tmp_path)


def test_rate_limit_header_sets_the_retry_delay(hub, pipe, monkeypatch):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    hub.busy_headers = {"RateLimit": '"api";r=0;t=123'}
    hub.busy["/commit/"] = 429
    pipe.push_to_hub("org/model")
    assert 123 in delays and "model_index.json" in hub.files("org/model")


def test_card_metadata_drops_the_provenance_of_replaced_weights(hub, pipe):
    pipe.push_to_hub("org/model")
    files = hub.files("org/model")
    old_metadata = b"---\nlicense: mit\nbase_model: org/base\ndatasets: [org/data]\n"
    hub.commit("org/model", files | {"README.md": files["README.md"].replace(b"---\n", old_metadata, 1)})
    pipe.push_to_hub("org/model")
    assert b"org/base" in hub.files("org/model")["README.md"]
    torch.nn.init.ones_(pipe.unet.conv_out.bias)
    pipe.push_to_hub("org/model")
    card = hub.files("org/model")["README.md"].decode()
    assert "license: mit" in card and "org/base" not in card and "org/data" not in card


@pytest.mark.slow
def test_card_of_a_short_run_reads_correctly(cli, hub, run):
    cli("push", run, "org/model")
    card = hub.files("org/model")["README.md"].decode()
    assert "Nothing else has been measured" in card and "took under a minute" in card
