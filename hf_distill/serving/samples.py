"""Built-in inputs, so that an export can be checked and timed without any data."""

import io

import numpy as np

from hf_distill.serving.pixels import open_image

SAMPLE_TEXTS = (
    "Fine.",
    "The parcel arrived two days late, but support sorted it out quickly.",
    "I would NOT buy this again: the lid cracked within a week, and it costs $49.99!",
    "央行下调利率，两市午后集体上涨",
    "Die Besprechung wurde auf nächsten Dienstag verschoben.",
    "A warm, funny and surprisingly moving film about a family that cannot stop arguing, even on holiday.",
    "主队加时赛逆转取胜 NBA季后赛席位仍有悬念",
)
SAMPLE_PAIRS = tuple(zip(SAMPLE_TEXTS, SAMPLE_TEXTS[2:]))


def sample_images() -> list[bytes]:
    """Smooth colours of several sizes and shapes, as PNG files."""
    files = []
    for index, size in enumerate([(40, 30), (32, 32), (97, 250), (300, 200), (64, 48)]):
        colours = np.random.default_rng(index).integers(256, size=4 * 4 * 3, dtype=np.uint8)
        image, file = open_image(b"P6 4 4 255\n" + colours.tobytes()), io.BytesIO()
        image.resize(size).save(file, "PNG")
        files.append(file.getvalue())
    return files
