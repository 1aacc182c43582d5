import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from training.data import crops, pictures

SIDES = st.integers(1, 300)


@given(SIDES, SIDES, st.floats(0.01, 1), st.integers(0, 2**32 - 1))
def test_a_random_box_lies_inside_its_image(width, height, min_scale, seed):
    boxes = crops.random_boxes(
        np.tile([width, height], (20, 1)), min_scale, crops.draws(seed, 0, np.arange(20))
    )
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= [width, height]).all()
    assert (boxes[:, :2] < boxes[:, 2:]).all()


def test_random_boxes_are_distributed_as_torchvisions():
    count, image = 4000, Image.new("RGB", (500, 375))
    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)])
    theirs = theirs[:, [1, 0, 3, 2]]
    drawn = crops.draws(0, 0, np.arange(count))
    ours = crops.random_boxes(np.tile(image.size, (count, 1)), 0.08, drawn)
    ours[:, 2:] -= ours[:, :2]
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours, theirs)]
    assert np.abs(quartiles[0] - quartiles[1]).max() < 10


def test_augmentation_depends_on_seed_epoch_and_index_alone():
    drawn = crops.draws(7, 3, np.array([5, 900_000]))
    assert (drawn[1] == crops.draws(7, 3, np.array([900_000]))[0]).all()
    for other in (crops.draws(8, 3, np.array([5])), crops.draws(7, 4, np.array([5])), drawn[1:]):
        assert not set(other[0]) & set(drawn[0])


@given(st.integers(20, 200), st.integers(20, 200), st.sampled_from([(32, 32), (32, 56), (48, 32)]))
def test_centre_crops_give_torchvisions_pixels(width, height, shape):
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    image, out = Image.fromarray(noise), np.full((1, *shape, 3), 99, np.uint8)
    pictures.paint([image], crops.centre_crops(np.array([image.size]), 36, *shape), out)
    expected = transforms.CenterCrop(shape)(transforms.Resize(36)(image))
    assert np.abs(out[0].astype(int) - np.asarray(expected)).max() == 0


def test_rectangles_round_as_the_original_did():
    sizes = np.array([(400, 300), (100, 200), (200, 300), (300, 300), (300, 200)])
    groups = [(m.tolist(), h, w) for m, h, w in crops.rectangular_groups(sizes, 288, batch=1)]
    assert groups == [
        ([1], 576, 288),
        ([2], 424, 288),
        ([3], 288, 288),
        ([0], 288, 376),
        ([4], 288, 432),
    ]
