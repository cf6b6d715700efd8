"""The pictures a build learns from, resized once into a file and split into training, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgenet.build.data.listing import NO_CLASS, Listing
from edgenet.build.data.rows import Rows, resume
from edgenet.build.progress import Notes, say, say_skipped, track
from edgenet.build.work import fingerprint
from edgenet.bundle.inputs import printable
from edgenet.bundle.pictures import Preprocess
from edgenet.bundle.splits import TEST, TRAIN, VALIDATION
from edgenet.errors import InputError, names

MAX_VALIDATION = 5000
MIN_PICTURES = 10
MAX_NAMED = 100

_BROKEN = -2

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class DataSet:
    pixels: Rows
    preprocess: Preprocess
    # For each row, the index of its label among the model's, or NO_CLASS.
    truth: Indices
    train: Indices
    validation: Indices
    test: Indices
    key: str
    # Whether the pictures are a video's frames. The validation frames are then its last ones, in order.
    is_footage: bool = False

    def batch(self, rows: Sequence[int] | Indices) -> NDArray[np.float32]:
        return self.preprocess.normalise(self.pixels.read(rows))


def load_data(
    listing: Listing, preprocess: Preprocess, label_of: Sequence[int], seed: int, work: Path, notes: Notes
) -> DataSet:
    """`label_of` maps the listing's classes to the model's labels. It is empty if they are not to be used."""
    key = fingerprint(listing.key, preprocess)
    pixels = Rows(work / f"pixels-{key}", (preprocess.height, preprocess.width, preprocess.depth), np.uint8)
    classes = _read(listing, preprocess, pixels, Rows(work / f"classes-{key}", (), np.int64))
    broken = np.flatnonzero(classes == _BROKEN)
    if len(broken):
        skipped = names((printable(listing.name(row)) for row in broken.tolist()), MAX_NAMED)
        notes.warn(f"Skipped {len(broken)} unreadable pictures: {skipped}")
    usable, truth = classes != _BROKEN, np.full(len(classes), NO_CLASS)
    if label_of:
        if len(strays := np.flatnonzero(classes == NO_CLASS)):
            example = printable(listing.name(strays[0]))
            notes.warn(f"Skipped {len(strays)} pictures that are in no class of the training set, such as {example}.")
        usable = classes >= 0
        truth[usable] = np.array(label_of)[classes[usable]]
    parts = np.array(listing.parts)
    train, validation, test = (np.flatnonzero(usable & (parts == part)) for part in (TRAIN, VALIDATION, TEST))
    if len(train) < MIN_PICTURES:
        raise InputError(f"There are {len(train)} usable pictures to train on, but a build needs {MIN_PICTURES}.")
    rng = np.random.default_rng(seed)
    held, is_footage = min(MAX_VALIDATION, len(train) // 5), listing.is_footage and not len(validation)
    if is_footage:  # Hold out the last frames: a random frame has near copies among the training frames.
        train, validation = train[:-held], train[-held:]
    else:
        if not len(validation):
            order = _interleaved(rng.permutation(train), truth)
            train, validation = order[held:], order[:held]
        validation = rng.permutation(validation)[:MAX_VALIDATION]
    tested = f", {len(test):,} for the test" if len(test) else ""
    say(f"Pictures: {len(train):,} to train on, {len(validation):,} for validation{tested}")
    key = fingerprint(key, label_of, seed, *validation[:1].tolist())
    return DataSet(pixels, preprocess, truth, rng.permutation(train), validation, test, key, is_footage)


def _interleaved(rows: Indices, truth: Indices) -> Indices:
    """Orders the rows so that every prefix is stratified by class. A class's only picture lands in the middle."""
    place = np.empty(len(rows))
    for label in np.unique(truth[rows]):
        members = np.flatnonzero(truth[rows] == label)
        place[members] = (np.arange(len(members)) + 0.5) / len(members)
    return rows[np.argsort(place, kind="stable")]


def _read(listing: Listing, preprocess: Preprocess, pixels: Rows, classes: Rows) -> Indices:
    count = len(listing.parts)
    done = resume([pixels, classes], count, "the resized pictures")
    for row in track(range(done, count), "Reading pictures"):
        try:
            picture, label = listing.read(row)
            resized = preprocess.pixels(picture)
        except InputError as error:
            say_skipped(listing.name(row), error)
            resized, label = np.zeros(pixels.shape, np.uint8), _BROKEN
        pixels.append(resized)
        classes.append(np.array(label))
    return classes.read(range(count))
