import json
import pickle
from dataclasses import replace

import pytest

from onnx_preflight.verification import Cause, Difference, Verdict, Verification
from onnx_preflight.verification.compare import Gap, Grade
from onnx_preflight.verification.verdict import Divergence, Observations, decide

DIFFERENCE = Difference("node", "value", {}, "it differs")


def diverged(cause, grade, *, strict=False, b_failed=False, **noise):
    divergence = Divergence(replace(DIFFERENCE, cause=cause), b_failed, Gap(grade, 1.0), **noise)
    return Observations(strict=strict, worst=grade, divergence=divergence)


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (Observations(), "unverified"),
        (Observations(worst=Grade.SAME), "identical"),
        (Observations(worst=Grade.CLOSE), "close"),
        (Observations(worst=Grade.SAME, obstacle="no memory"), "unverified"),
        (Observations(worst=Grade.SAME, blank=True), "unverified"),
        (Observations(worst=Grade.SAME, optimization=DIFFERENCE), "different"),
        (Observations(interface=DIFFERENCE), "different"),
        (diverged(Cause.JUMP, Grade.NEAR, noisy=True, noise=1), "different"),
        (diverged(Cause.ROUNDING, Grade.NEAR), "close"),
        (diverged(Cause.ROUNDING, Grade.NEAR, strict=True), "different"),
        (replace(diverged(Cause.ROUNDING, Grade.NEAR), optimization=DIFFERENCE), "different"),
        (diverged(Cause.ROUNDING, Grade.APART), "different"),
        (diverged(Cause.ROUNDING, Grade.APART, noisy=True), "unverified"),
        (diverged(Cause.UNLOCATED, Grade.NEAR), "unverified"),
        (diverged(Cause.UNLOCATED, Grade.NEAR, b_failed=True), "different"),
        (diverged(Cause.UNLOCATED, Grade.APART, noisy=True, noise=0.5), "unverified"),
        (diverged(Cause.UNLOCATED, Grade.APART, noisy=True, noise=0.01), "different"),
    ],
)
def test_the_verdict_follows_from_the_observations(seen, verdict):
    decision = decide(seen)
    assert decision.verdict == verdict
    assert (decision.reason is not None) == (verdict == "unverified")
    if verdict != "unverified":
        assert (decision.difference is not None) == (verdict == "different")


@pytest.mark.parametrize("word", [*Verdict, *Cause])
def test_verdicts_and_causes_act_as_plain_strings(word):
    plain = word.name.lower()
    assert word == plain and {plain: 1}[word] and pickle.loads(pickle.dumps(word)) is word
    for show in (str, repr, json.dumps, "{}".format, "{:>14}".format, "%s".__mod__):
        assert show(word) == show(plain)


def test_json_holds_no_enum():
    record = Verification(Verdict.DIFFERENT, first_difference=DIFFERENCE).to_json()
    assert type(record["verdict"]) is type(record["first_difference"]["cause"]) is str
