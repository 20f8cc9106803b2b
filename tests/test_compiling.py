"""What a compiled step and a GPU need, as far as any machine can check it."""

import os
from contextlib import contextmanager
from functools import partial
from itertools import islice

import pytest
import torch
import yaml
from helpers import TRAIN, python, saved_weights, seed, small_pipeline, stock_unet
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.exc import InductorError
from torch.utils.checkpoint import checkpoint

import ddpm_hf
from ddpm_hf import PaperUNet, fast
from ddpm_hf.config.settings import SampleSettings, TrainSettings
from ddpm_hf.data import TrainingData, load_training_data
from ddpm_hf.fast.twin import training_twin
from ddpm_hf.generation import Drawing
from ddpm_hf.runtime.hardware import CPU, choose_device
from ddpm_hf.runtime.team import Team
from ddpm_hf.training.building import new_pipeline, new_trainer
from ddpm_hf.training.plan import resolve


@pytest.fixture
def graphs(monkeypatch):
    """Counts what would be compiled, and compiles nothing."""
    monkeypatch.setattr(fast.engine, "can_compile", lambda device: True)
    counter = CompileCounter()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        yield counter
    torch.compiler.reset()


def conditional_pipeline(**config):
    unet = stock_unet(num_class_embeds=3, **config)
    unet.register_to_config(_class_names=["cat", "dog"])
    return small_pipeline(unet)


def trainer(dataset, device, **given):
    settings = TrainSettings(dataset=dataset, preset="tiny", batch_size=4, conditional=True, dropout=0.1, **given)
    images = load_training_data(settings, labelled=True).train
    plan = resolve(settings, None, None, TrainingData(images, None), Team(device))
    return new_trainer(plan, new_pipeline(plan, Team(device)), images, Team(device))


@contextmanager
def never_waiting(gpu):
    """A real GPU can tell by itself. A pretend one lists each value that the host reads."""
    if gpu:
        gpu.reads.clear()
        yield
        assert not gpu.reads
        return
    if not torch.cuda.is_available():
        pytest.skip("only CUDA reports waits")
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("read", ["item", "tolist", "cpu", "nonzero"])
def test_a_wait_is_noticed(pretend, read):
    with pretend("cuda") as gpu, pytest.raises(AssertionError), never_waiting(gpu):
        getattr(torch.ones(1, device="cuda"), read)()


@pytest.mark.parametrize("sampler", ["ancestral", "ddim", "fast"])
def test_the_sampling_loop_never_waits_for_the_device(gpu, sampler):
    pipe, generators = conditional_pipeline().to(choose_device()), [seed(0), seed(1)]
    pipe.enable_fast_inference()
    chosen = pipe.chain(2, 8, sampler, class_labels="cat", guidance_scale=2)
    states = chosen.states(pipe.noise(2, generators), chosen.options.solver(generators))
    next(states)  # The first step uploads the tables.
    with never_waiting(gpu):
        assert len(list(islice(states, 7))) == 7


@pytest.mark.parametrize("objective", [{"optimizer": "adam"}, {"loss": "hybrid", "variance_type": "learned_range"}])
def test_a_training_step_never_waits_for_the_device(dataset, gpu, objective):
    if choose_device().type == "mps" and "loss" in objective:
        pytest.skip("on MPS the decoder's term is computed by the CPU")
    training = trainer(dataset, choose_device(), **objective)
    training.advance()
    with never_waiting(gpu):
        loss = training.advance()
    assert loss.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sampling_is_one_graph_for_all_timesteps_and_a_short_last_batch(graphs, precision):
    pipe = conditional_pipeline(block_out_channels=(8, 64))
    pipe.enable_fast_inference(precision, compile=True)
    for sampler in ("ancestral", "fast"):
        settings = SampleSettings(sampler=sampler, steps=4, class_label="dog", guidance_scale=2, batch_size=3)
        assert [len(batch) for batch, _ in Drawing(pipe, settings, Team(CPU)).batches(range(8), 8)] == [3, 3, 2]
    assert graphs.frame_count == 1


@pytest.mark.slow
def test_training_is_one_graph_for_all_steps(graphs, dataset):
    training = trainer(dataset, torch.device("cpu"), compile="always")
    for _ in range(3):
        training.advance()
    assert graphs.frame_count == 1


def update_error(first, second, base):
    """The distance between two runs' weights, as a share of how far they moved from where they began."""
    names = list(saved_weights(base))
    first, second, base = (torch.cat([saved_weights(run)[n].flatten() for n in names]) for run in (first, second, base))
    return (first - second).norm() / (second - base).norm()


@pytest.mark.slow
def test_a_compiled_run_learns_the_same_and_resumes(dataset, device, tmp_path):
    shallow = {"block_out_channels": (64,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    small_pipeline(stock_unet(**shallow, add_attention=False)).save_pretrained(tmp_path / "base")
    settings = {"init_from": tmp_path / "base", "precision": "fp32", "conditional": True, "eval_every": 0}
    settings["threads"] = 2  # The order in which they finish must not matter.

    def train(name, steps, **more):
        ddpm_hf.train(dataset, output_dir=tmp_path / name, max_steps=steps, device=device.type, **settings, **more)
        return tmp_path / name

    whole = train("whole", 4, compile="always")
    train("parts", 2, compile="always")
    parts = train("parts", 4, resume=True)
    assert yaml.safe_load((parts / "settings.yaml").read_text())["compile"] == "always"
    assert update_error(parts, whole, tmp_path / "base") <= (0 if device.type == "cpu" else 0.05)
    assert update_error(train("eager", 4), whole, tmp_path / "base") < 0.05


@pytest.mark.slow
def test_without_a_compiler_the_images_are_the_same(cli, model, tmp_path):
    command = ["sample", model, "--num-images", 2, "--device", "cpu", "--output-dir"]
    env = {"CXX": os.devnull, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = python("-m", "ddpm_hf", *command, tmp_path / "asked", "--compile", "always", env=env)
    assert "without torch.compile" in done.stderr and "Traceback" not in done.stderr
    cli(*command, tmp_path / "plain")
    assert (tmp_path / "asked" / "grid.png").read_bytes() == (tmp_path / "plain" / "grid.png").read_bytes()


def test_only_jobs_that_repay_it_are_compiled():
    unet = PaperUNet.from_preset("tiny")
    activations_per_image = 20 * 32 * 32 * fast.count_features_per_pixel(unet)
    assert [fast.should_compile("auto", CPU, count * activations_per_image) for count in (64, 50_000)] == [False, True]
    assert fast.should_compile("always", CPU, 1) and not fast.should_compile("never", CPU, 1e15)


@pytest.mark.slow
def test_auto_never_adds_cuda_graphs(pretend, monkeypatch, cli, model, dataset, tmp_path):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode=None, **_: (modes.append(mode), function)[1])
    monkeypatch.setitem(fast.compiling.BREAK_EVEN, "cuda", 0)
    with pretend("cuda"):
        cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path / "auto")
        assert modes and not any(modes)
        cli(*TRAIN, "--dataset", dataset, "--output-dir", tmp_path / "asked", "--compile", "graphs")
        assert modes[-1] == "reduce-overhead"


@pytest.mark.slow
@pytest.mark.parametrize("failing_pass", ["fw_compiler", "bw_compiler"])
def test_a_network_that_fails_to_compile_runs_uncompiled(cli, model, dataset, tmp_path, caplog, failing_pass):
    def compiler(graph, _):
        if any("convolution" in str(node.target) for node in graph.graph.nodes):  # The first small trial passes.
            raise InductorError(RuntimeError("no such kernel"), None)
        return make_boxed_func(graph)

    working = dict.fromkeys(["fw_compiler", "bw_compiler"], lambda graph, _: make_boxed_func(graph))
    jobs = {"run": [*TRAIN, "--dataset", dataset, "--init-from", model, "--num-train-timesteps", 40]}
    jobs |= {"samples": ["sample", model, "--num-images", 2]} if failing_pass == "fw_compiler" else {}
    for name, command in jobs.items():
        caplog.clear()
        torch.compiler.reset()
        with torch.compiler.set_stance(force_backend=aot_autograd(**working | {failing_pass: compiler})):
            cli(*command, "--output-dir", tmp_path / name, "--compile", "always")
        assert "without torch.compile" in caplog.text
        cli(*command, "--output-dir", tmp_path / "plain")
        result = "grid.png" if name == "samples" else "unet/diffusion_pytorch_model.safetensors"
        assert (tmp_path / name / result).read_bytes() == (tmp_path / "plain" / result).read_bytes()
    torch.compiler.reset()


def test_a_compilation_that_failed_is_not_tried_again(pipe, monkeypatch, caplog):
    def failing(*_):
        raise InductorError(RuntimeError("no such kernel"), None)

    monkeypatch.setattr(fast.engine, "can_compile", lambda device: True)
    monkeypatch.setattr(fast.calling, "_compiled_call", lambda compiled: failing)
    pipe.enable_fast_inference("fp32", compile=True)
    for _ in range(2):
        pipe(num_inference_steps=2)
    assert caplog.text.count("without torch.compile") == 1


@pytest.mark.slow
@pytest.mark.parametrize("recomputed", [False, True])
def test_compiled_dropout_draws_each_mask_afresh_and_once(recomputed):
    layer, x = training_twin(torch.nn.Dropout(0.5)), torch.ones(2, 4, 8, 8, requires_grad=True)
    drop = partial(checkpoint, layer, use_reentrant=False) if recomputed else layer
    twice = torch.compile(lambda x: (drop(x), drop(x)), fullgraph=True)
    outputs = [*twice(x), *twice(x)]
    assert len(torch.stack(outputs).unique(dim=0)) == 4
    assert torch.equal(torch.autograd.grad(outputs[1].sum(), x)[0], outputs[1])
