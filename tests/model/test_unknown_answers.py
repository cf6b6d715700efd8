"""`policy.min_confidence`: an unsure answer goes on to a later exit, and in the end has no label."""

import pytest
from programs import results_in, sets, summary_in


@pytest.mark.parametrize("verb", ["run", "simulate"])
def test_no_label_is_given_under_the_least_confidence(programs, tmp_path, verb):
    policy = sets(policy__threshold=0.3, policy__min_confidence=0.8, policy__adapt="none", policy__deadline_ms=0)
    said = programs.run(verb, "mesh3", *policy, "--count", 100, "--out", "out").stdout
    results, summary = results_in(tmp_path / "out"), summary_in(tmp_path / "out")
    unknown = [one for one in results if one["status"] != "ok"]
    assert {(one["status"], one["reason"], one["label"], one["exit"]) for one in unknown} == {
        ("unknown", "low_confidence", None, 3)
    }
    assert all(one["top"][0]["confidence"] < 0.8 for one in unknown)
    assert all(one["confidence"] >= 0.8 for one in results if one not in unknown)
    assert (summary["unknown"], summary["ok"] + len(unknown)) == (len(unknown), 100)
    assert f"{len(unknown)} unknown" in said
