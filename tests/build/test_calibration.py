"""The arithmetic of a build, on made-up scores; and the files that users write for one."""

import numpy as np
import pytest

from edgenet.build.exits import selection as placement
from edgenet.build.exits.frontier import Exit, default_point, fit_temperature, frontier, point_at
from edgenet.build.exits.selection import last_useful, place
from edgenet.build.recipe import load_recipe
from edgenet.release import MODELS


def exits_of(*skills, count=4000, seed=0):
    """Calibrated exits on pictures of one difficulty each."""
    ease, luck = np.random.default_rng(seed).random((2, count))
    confidences = [0.1 + 0.9 * ease ** (1 / skill) for skill in skills]
    return [Exit(confidence, luck < confidence) for confidence in confidences]


def test_the_temperature_undoes_overconfidence():
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (5000, 10))
    truth = (logits + chance.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(3 * logits, truth) == pytest.approx(3, rel=0.05)


def test_the_frontier_is_as_good_as_any_thresholds_on_a_grid_at_any_price_of_compute():
    exits, costs = exits_of(1, 3, 9), [0.2, 0.5, 1.0]
    points = frontier(exits, costs)
    compute, accuracy = [point.compute for point in points], [point.accuracy for point in points]
    assert (compute, accuracy) == (sorted(compute), sorted(accuracy))
    grid = [point_at(exits, costs, (a, b)) for a in np.linspace(0, 1, 21) for b in np.linspace(0, 1, 21)]
    for price in (0.02, 0.1, 0.3, 0.5, 1, 2):
        found, searched = (max(point.accuracy - price * point.compute for point in some) for some in (points, grid))
        assert found >= searched - 0.0005


@pytest.mark.parametrize("loss", [0.01, 0.05])
def test_the_default_point_holds_its_loss_on_other_pictures(loss):
    exits, unseen, costs = exits_of(1, 3, 9), exits_of(1, 3, 9, count=50_000, seed=1), [0.2, 0.5, 1.0]
    point = default_point(exits, costs, frontier(exits, costs), loss)
    assert loss / 4 < unseen[-1].accuracy - point_at(unseen, costs, point.thresholds).accuracy <= loss


def test_a_handful_of_pictures_vouches_for_no_early_exit():
    exits = exits_of(5, 9, count=20)
    assert default_point(exits, [0.5, 1], frontier(exits, [0.5, 1]), 0.01).thresholds == (1,)


def test_placement_skips_a_useless_exit_a_costly_head_and_a_useless_tail():
    exits, depths = exits_of(0.01, 2, 2.1, 9, 9, 5), [0.15, 0.2, 0.25, 0.7, 0.9, 1.0]
    assert last_useful(exits) == 3
    assert place(exits, depths, [0.01] * 6, most=3, last=3, max_loss=0.01) == [1, 3]
    assert place(exits, depths, [0.01, 0.3, 0.01, 0.01, 0.01, 0.01], most=3, last=3, max_loss=0.01) == [2, 3]


def test_placement_counts_the_cap_that_a_late_first_exit_puts_on_a_fleet(monkeypatch):
    given = exits_of(0.7, 6, 9), [0.1, 0.45, 1.0], [0.03] * 3
    assert place(*given, most=2, last=2, max_loss=0.01) == [0, 1, 2]
    monkeypatch.setattr(placement, "BOARDS", 1)
    assert place(*given, most=1, last=2, max_loss=0.01) == [1, 2]
    monkeypatch.undo()
    assert place(*given, most=1, last=2, max_loss=0.01) == [0, 2]


def test_a_recipes_paths_start_from_its_folder_and_options_win(tmp_path):
    (tmp_path / "pets").mkdir()
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    (tmp_path / "r.toml").write_text(
        'backbone = "resnet18"\nImages = "pets"\nlabels = "names.txt"\nSize = 64\nint8 = true'
    )
    recipe = load_recipe(str(tmp_path / "r.toml"), {"size": 32, "int8": False, "seed": None}, ["heads.hidden=0"])
    assert (recipe.images, recipe.labels) == (str(tmp_path / "pets"), ["cat", "dog"])
    assert (recipe.size, recipe.int8, recipe.heads.hidden) == (32, False, 0)


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_found_by_name(path):
    assert load_recipe(path.stem, {}).images.startswith("torchvision:")
