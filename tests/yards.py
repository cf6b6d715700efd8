"""A drawn yard with textured objects in it, and a camera's gate that is shown its frames."""

from collections import Counter

import numpy as np
from PIL import Image
from scipy import ndimage

from edgenet.bundle.mosaic import InputShape, Mosaic
from edgenet.bundle.pictures import PictureFrame
from edgenet.fabric.wire.messages import Box, Verdict
from edgenet.model.tasks.boxes import overlaps, table_of
from edgenet.streams.gate.gate import Gate

OPEN, FIXED = InputShape((320, 320), 32), InputShape((320, 320))
# Like a real detector, the one here misses what is smaller than this in its input.
LEAST_PX = 9


def texture(size, seed, low=50, high=170, grain=8):
    coarse = np.random.default_rng(seed).integers(low, high, (size[1] // grain + 1, size[0] // grain + 1), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR), np.float32)


def painted(grey, objects=()):
    """Each object is red, with a pattern of its own, and may reach beyond the frame."""
    image = Image.fromarray(grey.clip(0, 255).astype(np.uint8)).convert("RGB")
    for seed, edges in enumerate(objects):
        left, top, right, bottom = map(round, edges)
        pattern = Image.fromarray(texture((24, 24), seed, 0, 110, 6).astype(np.uint8))
        red = Image.merge("RGB", [Image.new("L", (24, 24), 240), pattern, pattern])
        image.paste(red.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
    return image


def detect(image):
    """A box around each red patch."""
    pixels, boxes = np.asarray(image, np.int16), []
    for rows, columns in ndimage.find_objects(ndimage.label(pixels[..., 0] - pixels[..., 1] > 70)[0]):
        if min(rows.stop - rows.start, columns.stop - columns.start) >= LEAST_PX:
            edges = np.divide((columns.start, rows.start, columns.stop, rows.stop), image.size * 2)
            boxes.append(Box(0, 0.9, *edges.tolist()))
    return Verdict(0, 0, 1.0, boxes=tuple(boxes), frame_size=image.size)


class Watch:
    def __init__(self, shape=OPEN, masks=(), threshold=0.8, detector=detect):
        self.shape, self.masks, self.threshold, self.detector = shape, masks, threshold, detector
        # `inputs` is the detector's work, in whole inputs.
        self.gate, self.steps, self.inputs = None, Counter(), 0.0

    def see(self, image):
        """Takes frames at 10 a second. Returns the boxes' edges in pixels."""
        frame, clock_ms = PictureFrame(image, 0, (256, 256)), 100.0 * self.steps.total()
        if self.gate:
            self.gate.view.see(frame, clock_ms)
        else:
            self.gate = Gate(frame, clock_ms, self.shape, self.masks)
        if look := self.gate.plan(self.threshold):
            self.gate.learn(look, [self._run(one) for one in look.inputs])
        self.steps[look.step if look else "still" if self.gate.view.is_still else "followed"] += 1
        return table_of(self.gate.view.answer(0.3)[0])[:, 2:] * (image.size * 2)

    def _run(self, one):
        image = one.picture(None).copy()
        assert not isinstance(one, Mosaic) or max(one.size) <= 320
        self.inputs += self.shape.share(one.size) if isinstance(one, Mosaic) else 1
        image.thumbnail(self.shape.size)
        return self.detector(image)


def fit(boxes, wanted):
    """The overlap of the box that fits best."""
    return overlaps(np.array([wanted], float), boxes).max(initial=0)
