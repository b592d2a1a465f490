"""A `transformers` image processor as the few settings by which serving and training both prepare an image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers

from hf_distill.errors import DistillError
from hf_distill.serving.pixels import Pixels, open_image
from hf_distill.serving.samples import sample_images

IMAGE_COLUMNS = ("image", "img")
CROPPED_BELOW = 384
"""ConvNeXt's processor, which ResNet's is too, squashes an image from this size on."""


def pixel_settings(processor: Any) -> dict[str, Any]:
    """See `serving.pixels.Pixels`. They are checked against the processor itself."""
    settings, samples = _settings(processor), sample_images()
    ours = Pixels(settings).feed(Pixels(settings).encode(samples))["pixel_values"]
    theirs = processor(list(map(open_image, samples)), return_tensors="pt")["pixel_values"].numpy()
    # Where torchvision is installed, its resizing differs from Pillow's in the last bit of a pixel.
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > settings["scale"] / min(settings["std"]):
        raise DistillError(
            f"{type(processor).__name__} does more than resize, crop and normalise, so serving cannot repeat it. "
            "Use a model with another processor, or the trainer with your own `pixel_values`."
        )
    return settings


def _settings(processor: Any) -> dict[str, Any]:
    options = processor.to_dict()
    size, crop = (_without_none(options.get(name)) for name in ("size", "crop_size"))
    resize: Any = size.get("shortest_edge") or [size.get("height"), size.get("width")]
    kept = [crop["height"], crop["width"]] if options.get("do_center_crop") and crop else resize
    if options.get("crop_pct") and isinstance(resize, int):
        kept = [resize, resize]
        resize = int(resize / options["crop_pct"]) if resize < CROPPED_BELOW else kept
    if not (options.get("do_resize") and isinstance(kept, list) and all(kept)):
        raise DistillError(f"{type(processor).__name__} gives images of several sizes. Use one that resizes or crops.")
    normalizes = options.get("do_normalize")
    return {
        "resize": resize,
        "size": kept,
        "resample": int(options["resample"]),
        "scale": options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1.0,
        "mean": _listed(options["image_mean"]) if normalizes else [0.0],
        "std": _listed(options["image_std"]) if normalizes else [1.0],
    }


def square_processor(like: Any, side: int) -> Any:
    """A stock processor that scales each image to this square, and treats its values as `like` does."""
    settings = pixel_settings(like)
    # Without torchvision, transformers 5 has only the class with the longer name.
    kind = getattr(transformers, "ViTImageProcessorPil", None) or transformers.ViTImageProcessor
    return kind(
        size={"height": side, "width": side},
        resample=settings["resample"],
        rescale_factor=settings["scale"],
        image_mean=settings["mean"] * (3 // len(settings["mean"])),
        image_std=settings["std"] * (3 // len(settings["std"])),
    )


def _without_none(size: Any) -> dict[str, int]:
    return {name: value for name, value in dict(size or {}).items() if value}


def _listed(values: Any) -> list[float]:
    return list(values) if isinstance(values, list | tuple) else [values]


def image_of(example: Mapping[str, Any]) -> Any:
    """A training example's image, as Pillow's or as the content of its file."""
    image = next((example[name] for name in IMAGE_COLUMNS if name in example), None)
    if image is None:
        raise DistillError(f"An example has {list(example)}. Name its image 'image', or give its `pixel_values`.")
    return image
