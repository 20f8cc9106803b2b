"""`train`, `evaluate` and `bits_per_dim` take the same things in Python."""

import datasets
import numpy as np
import pytest
import torch
from helpers import pixels, random_images, seed
from PIL import Image

import ddpm_hf
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import as_tables, load_training_data

IMAGES = random_images(12)
LABELS = [0, 1] * 6
QUICK = {"max_steps": 1, "batch_size": 2, "num_train_timesteps": 30, "eval_every": 0}


class Pets(torch.utils.data.Dataset):
    """As torchvision's are."""

    classes = ["cat", "dog"]  # noqa: RUF012

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return tensor()[index] / 255, LABELS[index]


def tensor():
    return torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def table(images=IMAGES):
    rows = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": LABELS})
    return rows.cast_column("label", datasets.ClassLabel(names=Pets.classes))


def negatives(batch):
    return {
        "input": [1 - torch.tensor(np.array(image)).permute(2, 0, 1) / 127.5 for image in batch["image"]],
        "label": batch["label"],
    }


FORMS = {
    "array": lambda: IMAGES,
    "integers": lambda: IMAGES.astype(int),
    "tensor": tensor,
    "pair": lambda: (IMAGES, LABELS),
    "floats": lambda: tensor() / 127.5 - 1,
    "list": lambda: list(map(Image.fromarray, IMAGES)),
    "generator": lambda: (image / 255 for image in IMAGES),
    "nested lists": lambda: datasets.Dataset.from_dict({"x": IMAGES / 255}),
    "torch dataset": Pets,
    "tensor dataset": lambda: torch.utils.data.TensorDataset(tensor(), torch.tensor(LABELS)),
    "transform": lambda: table(255 - IMAGES).with_transform(negatives),
    "stream": lambda: table().to_iterable_dataset(),
    "mapped stream": lambda: (
        table(255 - IMAGES).to_iterable_dataset().map(negatives, batched=True, remove_columns="image")
    ),
}


def load(data, labelled=False, **settings):
    return load_training_data(DataSettings(**settings), as_tables(data), labelled=labelled)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_data(pipe, extractor, form):
    assert np.array_equal(pixels(load(FORMS[form]()).train), IMAGES)
    scores = [pipe.bits_per_dim(images, seed(), num_evaluations=2).total for images in (FORMS[form](), IMAGES)]
    assert torch.equal(*scores)
    report = ddpm_hf.evaluate(FORMS[form](), FORMS[form](), extractor=extractor).report
    assert len(report["near_copies"]) == 12 and report["reference"]["digest"] == load(IMAGES).train.digest


@pytest.mark.slow
@pytest.mark.parametrize("form", ["torch dataset", "transform", "stream"])
def test_training_keeps_the_classes_and_resumes(tmp_path, form):
    ddpm_hf.train(FORMS[form](), output_dir=tmp_path, conditional=True, **QUICK)
    pipe = ddpm_hf.train(FORMS[form](), output_dir=tmp_path, resume=True, max_steps=2)
    assert pipe.class_names == ["cat", "dog"] and pipe.record.training["steps"] == 2


def test_a_changed_transform_is_seen_and_a_random_one_is_repeated():
    rows, shift = table(), [0]
    rows.set_transform(lambda batch: {"x": [np.array(image) // 2 + shift[0] for image in batch["image"]]})
    assert np.array_equal(pixels(load(rows).train), IMAGES // 2)
    shift[0] = 5
    assert np.array_equal(pixels(load(rows).train), IMAGES // 2 + 5)
    rows.set_transform(lambda batch: {"x": [torch.rand(3, 8, 8) for _ in batch["image"]]})
    first = load(rows).train.digest
    torch.manual_seed(5)
    assert load(rows).train.digest == first


def test_the_mode_of_an_image_column_is_honoured():
    grey = table().cast_column("image", datasets.Image(mode="L"))
    assert np.array_equal(pixels(load(grey).train)[..., 0], [np.asarray(row["image"]) for row in grey])


def test_splits_transparency_and_the_channels_of_a_tensor():
    data = load({"training": [Image.new("RGBA", (8, 8), (255, 0, 0, 128))], "dev": IMAGES})
    assert pixels(data.train)[0, 0, 0].tolist() == [255, 127, 127] and len(data.held_out) == 12
    cubes = torch.from_numpy(random_images(2, (8, 8, 8)))
    assert torch.equal(load(cubes).train[:], cubes)
    assert load(cubes[..., :5]).train.shape == (5, 8, 8)


@pytest.mark.parametrize(
    ("samples", "data", "window"),
    [
        (IMAGES / 850, IMAGES / 850, (0, 0.3)),
        (IMAGES / 255, IMAGES - 100.0, (-100, 155)),
        (IMAGES.astype(int) // 5, IMAGES // 5, None),
    ],
)
def test_samples_are_scaled_as_the_data_is(extractor, samples, data, window):
    assert ddpm_hf.evaluate(samples, data, extractor=extractor, window=window).report["precision"] == 1


def test_floats_of_another_range_are_not_scored(pipe):
    pipe.unet.register_to_config(_window="0,1")
    assert pipe.bits_per_dim((tensor() / 255).bfloat16(), num_evaluations=2).mean > 0
    with pytest.raises(ValueError, match="1 is white"):
        pipe.bits_per_dim(tensor() / 127.5 - 1)


def test_a_model_scores_deep_values_by_its_own_window(tmp_path):
    pipe = ddpm_hf.train(IMAGES * 4.0 - 200, output_dir=tmp_path, window=(-200, 820), **QUICK)
    pipe = ddpm_hf.DDPMPaperPipeline.from_pretrained(tmp_path)
    dark = IMAGES // 4
    assert torch.equal(
        *(pipe.bits_per_dim(images, seed(), num_evaluations=2).total for images in (dark * 4.0 - 200, dark))
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no images"),
        ({"image": IMAGES, "label": LABELS}, "holds splits"),
        ({"train": "folder"}, "cannot be a path"),
        (5, "not a int"),
        ([1, 2], "no picture"),
        (torch.utils.data.DataLoader(Pets()), r"\.dataset"),
    ],
)
def test_what_is_no_data_gets_a_short_error(tmp_path, data, message):
    with pytest.raises(ddpm_hf.UserError, match=message):
        ddpm_hf.train(data, output_dir=tmp_path, **QUICK)
