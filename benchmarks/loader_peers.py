"""torchvision's, FFCV's and DALI's loaders, in each of the settings that `loader` tries.

Each function returns, for each setting's name, a function that yields one pass of batches.
"""

from functools import partial
from itertools import product

import cv2
import numpy as np
import torch
import torchvision
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip, ToTensor
from ffcv.writer import DatasetWriter
from nvidia.dali import fn, pipeline_def, types
from torchvision import transforms
from torchvision.transforms import v2

BATCHES = (25, 125)  # a small one stays in the processor's cache


def torchvision_settings(root, phase):
    def batches(decoder, batch):
        kit = transforms if decoder == "Pillow" else v2
        crop = kit.RandomResizedCrop(phase.size, scale=(phase.min_scale, 1))
        steps = [crop, kit.RandomHorizontalFlip()]
        how = {"loader": torchvision.io.decode_image} if kit is v2 else {}
        steps += [] if kit is v2 else [transforms.PILToTensor()]
        dataset = torchvision.datasets.ImageFolder(root / "jpeg/train", kit.Compose(steps), **how)
        return (images for images, _ in torch.utils.data.DataLoader(dataset, batch, shuffle=True))

    return {
        f"{decoder}, batch {batch}": partial(batches, decoder, batch)
        for decoder, batch in product(("Pillow", "decode_image"), BATCHES)
    }


def ffcv_settings(root, phase, mode):
    """FFCV allocates its buffers anew in each epoch, so a long one is tried too."""
    dataset = torchvision.datasets.ImageFolder(root / "exact/train")
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=90), "label": IntField()}
    path = str(root / f"{mode}.beton")
    DatasetWriter(path, fields, num_workers=2).from_indexed_dataset(dataset)

    def setting(batch, repeats, flip):
        size, scale = (phase.size, phase.size), (phase.min_scale, 1)
        steps = [RandomResizedCropRGBImageDecoder(size, scale=scale)]
        steps += [RandomHorizontalFlip()] if flip == "its own" else []
        loader = Loader(
            path,
            batch,
            num_workers=1,
            order=OrderOption.RANDOM,
            indices=np.tile(np.arange(len(dataset)), repeats),
            batches_ahead=3 if repeats == 1 else 1,
            pipelines={"image": [*steps, ToTensor()], "label": [IntDecoder(), ToTensor()]},
        )
        finish = _flip_half if flip == "OpenCV's" else lambda images: images
        return lambda: (finish(images) for images, _ in loader)

    tried = [(125, 1, "its own"), (125, 4, "its own"), *((n, 4, "OpenCV's") for n in BATCHES)]
    return {
        f"batch {batch}, epochs of {repeats * len(dataset):,}, {flip} flip": setting(
            batch, repeats, flip
        )
        for batch, repeats, flip in tried
    }


def _flip_half(images):
    for image in images.numpy()[::2]:
        cv2.flip(image, 1, dst=image)
    return images


def dali_settings(root, phase):
    def setting(antialias, fast_idct, batch):
        @pipeline_def(batch_size=batch, num_threads=1, device_id=None)
        def pipeline():
            jpegs, labels = fn.readers.file(file_root=str(root / "jpeg/train"), random_shuffle=True)
            crops = fn.decoders.image_random_crop(
                jpegs,
                device="cpu",
                output_type=types.RGB,
                random_area=[phase.min_scale, 1.0],
                use_fast_idct=fast_idct,
            )
            resized = fn.resize(crops, size=[phase.size, phase.size], antialias=antialias)
            return fn.flip(resized, horizontal=fn.random.coin_flip()), labels

        (built := pipeline()).build()
        return lambda: (built.run()[0] for _ in range(1000 // batch))

    return {
        f"antialias={antialias}, use_fast_idct={fast}, batch {batch}": setting(
            antialias, fast, batch
        )
        for antialias, fast, batch in product((True, False), (False, True), BATCHES)
    }
