"""Real processes: launched, killed and resumed."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
import yaml
from helpers import ROOT, TRAIN, assert_same_weights, first_gradient, python, ranks

from ddpm_hf import DDPMPaperPipeline

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "scripts" / "train.py"
COUNTING = """
import sys, diffusers, ddpm_hf.cli
images, forward = [], diffusers.UNet2DModel.forward
diffusers.UNet2DModel.forward = lambda self, x, *rest: (images.append(len(x)), forward(self, x, *rest))[1]
ddpm_hf.cli.main()
sys.stderr.write(f"evaluated {sum(images)}\\n")
"""


def flags(dataset, folder, *more):
    run = ["--batch-size", 6, "--eval-every", 0, "--log-every", 1]
    machine = ["--threads", 1, "--precision", "fp32", "--device", "cpu"]
    return [str(flag) for flag in (SCRIPT, "--dataset", dataset, "--output-dir", folder, *run, *machine, *more)]


def kill_when(command, condition):
    process = psutil.Popen([sys.executable, *command], stderr=subprocess.DEVNULL)
    deadline = time.monotonic() + 300
    try:
        while not condition():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.002)
    finally:
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)


@pytest.mark.parametrize("launcher", [[], ranks(2)], ids=["one rank", "two ranks"])
def test_a_killed_run_resumes_bit_for_bit(dataset, tmp_path, launcher):
    options = ["--max-steps", 24, "--checkpoint-every", 4, "--dropout", 0.1, "--resume"]
    python(*launcher, *flags(dataset, tmp_path / "whole", *options))
    folder = tmp_path / "killed"
    command = [*launcher, *flags(dataset, folder, *options)]
    # Once in the middle of writing a checkpoint, and once between checkpoints.
    kill_when(command, lambda: any(folder.glob(".ddpm_hf/*/checkpoints/step-000000008.safetensors")))
    assert DDPMPaperPipeline.from_pretrained(folder).record.training["steps"] in (4, 8)
    kill_when(command, lambda: '"step": 14' in (folder / "log.jsonl").read_text())
    python(*command)
    assert_same_weights(folder, tmp_path / "whole")
    assert [json.loads(line)["step"] for line in (folder / "log.jsonl").read_text().splitlines()] == list(range(1, 25))


def test_two_ranks_match_one_and_a_run_can_change_between_them(cli, dataset, tmp_path):
    options = ["--optimizer", "adam", "--learning-rate", 1e-3, "--warmup-steps", 4, "--conditional", "--resume"]
    options += ["--dropout", 0]  # Each rank draws its own masks.
    uneven = ["--gradient-accumulation-steps", 2, "--eval-every", 3]
    done = python(*ranks(2), *flags(dataset, tmp_path / "two", *options, *uneven, "--max-steps", 4))
    assert "2 process(es)" in done.stderr
    python(*flags(dataset, tmp_path / "two", *options, "--max-steps", 6))
    launched = python("-m", "accelerate.commands.launch", *flags(dataset, tmp_path / "one", *options, "--max-steps", 6))
    assert "1 process(es)" in launched.stderr
    assert_same_weights(tmp_path / "two", tmp_path / "one", atol=5e-5)


def test_two_ranks_have_the_gradient_of_one(cli, model, dataset, tmp_path):
    options = ["--init-from", model, "--max-steps", 1, "--max-grad-norm", 1e9]
    python(*ranks(2), *flags(dataset, tmp_path / "two", *options, "--gradient-accumulation-steps", 2))
    cli("train", *flags(dataset, tmp_path / "one", *options)[1:])
    torch.testing.assert_close(first_gradient(tmp_path / "two"), first_gradient(tmp_path / "one"))


def test_ranks_with_different_checkpoints_do_not_run(cli, dataset, tmp_path):
    cli("train", *flags(dataset, tmp_path / "0", "--max-steps", 1)[1:])
    script = tmp_path / "apart.py"
    script.write_text(
        "import os, sys, ddpm_hf.cli\nddpm_hf.cli.main(['train', *sys.argv[2:], '--output-dir', os.environ['RANK']])"
    )
    done = python(*ranks(2), script, *flags(dataset, "unused", "--max-steps", 2, "--resume"), cwd=tmp_path, check=False)
    assert done.returncode and "different checkpoints" in done.stderr


def test_ranks_that_do_not_see_each_other_do_not_run(dataset, tmp_path):
    done = python(*flags(dataset, tmp_path), env={"WORLD_SIZE": "2"}, check=False)
    assert done.returncode == 2 and "2 processes were started" in done.stderr
    assert not (tmp_path / "log.jsonl").exists()


def test_two_ranks_share_the_sampling(cli, model, tmp_path):
    options = ["sample", model, "--num-images", 5, "--sampler", "ancestral", "--format", "npz", "--precision", "fp32"]
    python(*ranks(2), "-m", "ddpm_hf", *options, "--output-dir", tmp_path / "two")
    cli(*options, "--output-dir", tmp_path / "one")
    two, one = (np.load(tmp_path / name / "samples.npz")["arr_0"].astype(int) for name in ("two", "one"))
    assert one.shape == (5, 8, 8, 3) and np.abs(two - one).max() <= 1


@pytest.mark.parametrize("command", ["likelihood", "evaluate"])
def test_two_ranks_share_a_score_and_print_it_once(cli, run, extractor, command):
    quick = ["--num-images", 13, "--steps", 2, "--extractor", extractor, "--precision", "fp32"]
    options = [command, run, "--json", *(quick if command == "evaluate" else ["--max-images", 3])]
    script = run.parent / "counted.py"
    script.write_text(COUNTING)
    done = python(*ranks(2), script, *options)
    two, one = json.loads(done.stdout), json.loads(cli(*options))
    key = "kid" if command == "evaluate" else "bits_per_dim"
    assert two[key] == pytest.approx(one[key], rel=1e-3)
    assert sorted(re.findall(r"evaluated (\d+)", done.stderr)) == (["12", "14"] if key == "kid" else ["30", "60"])


def test_a_fit_is_made_once_under_a_launcher(run):
    script = run.parent / "counted.py"
    script.write_text(COUNTING)
    counts = re.findall(r"evaluated (\d+)", python(*ranks(2), script, "fit-variance", run).stderr)
    assert len(counts) == 2 and counts.count("0") == 1
    assert "_fitted_variance" in DDPMPaperPipeline.from_pretrained(run).scheduler.config


def test_a_slow_first_decode_does_not_time_the_other_rank_out(dataset, tmp_path):
    """The launcher's own group gives up after two seconds here, as NCCL's does after ten minutes."""
    script = tmp_path / "slow.py"
    script.write_text("""
import datetime, sys, time, torch, ddpm_hf.cli, ddpm_hf.data.cache as cache, ddpm_hf.training
torch.distributed.init_process_group("gloo")
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
decode = cache.decode
cache.decode = lambda *given: (time.sleep(4 * (torch.distributed.get_rank() == 0)), decode(*given))[1]
ddpm_hf.cli.main(["train", *sys.argv[2:]])
""")
    python(*ranks(2), script, *flags(dataset, tmp_path / "run", "--max-steps", 1))
    assert DDPMPaperPipeline.from_pretrained(tmp_path / "run").record.training["steps"] == 1


def launch(*arguments, **options):
    return python("-m", "accelerate.commands.launch", *arguments, **options)


def test_the_launchers_flags_have_their_effect(dataset, tmp_path):
    options = ["--mixed_precision", "no", "--gradient_accumulation_steps", 2, "--num_cpu_threads_per_process", 1]
    launch("--cpu", *options, SCRIPT, *TRAIN[1:], "--dataset", dataset, "--output-dir", tmp_path)
    saved = yaml.safe_load((tmp_path / "settings.yaml").read_text())
    assert saved == saved | {"precision": "fp32", "gradient_accumulation_steps": 2, "threads": 1, "device": "cpu"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cpu", "--num_processes", 2], "torchrun --nproc-per-node 2"),
        (["--gradient_accumulation_steps", 2], "no use for"),
        (["--mixed_precision", "bf16"], "disagree"),
    ],
)
def test_the_launchers_flags_are_otherwise_refused(model, tmp_path, options, message):
    done = launch(*options, "-m", "ddpm_hf", "sample", model, "--precision", "fp32", cwd=tmp_path, check=False)
    assert done.returncode and message in done.stderr


def test_every_rank_of_a_script_may_save(model, tmp_path):
    script = tmp_path / "save.py"
    script.write_text("""
import sys, torch, ddpm_hf
pipe = ddpm_hf.DDPMPaperPipeline.from_pretrained(sys.argv[1])
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
pipe.save_pretrained(sys.argv[2])
torch.distributed.destroy_process_group()
""")
    python(*ranks(2), script, model, tmp_path / "saved")
    assert_same_weights(tmp_path / "saved", model)
