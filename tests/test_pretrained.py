"""Real weights, from the Hugging Face hub. `make model-test` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import each

from benchmarks import accuracy

pytestmark = pytest.mark.pretrained


@each("name", accuracy.LANGUAGE_MODELS)
def test_perplexity_stays_near_the_originals(name):
    results = accuracy.perplexities(name, windows=2, variants=("unquantised", "fp8"), dtype="float32")
    assert results["unquantised"] == pytest.approx(results["original"], rel=0.005)
    assert results["fp8"] == pytest.approx(results["original"], rel=0.03)


@each("name", accuracy.LANGUAGE_MODELS)
def test_int4_is_no_worse_than_llmcompressor_s_plain_rounding(name):
    pytest.importorskip("llmcompressor")
    results = accuracy.perplexities(name, 2, ("int4_weight 128", "llmcompressor 128"), dtype="float32")
    assert results["original"] < results["int4_weight 128"] <= results["llmcompressor 128"]


def test_a_calibrated_int8_classifier_agrees_with_the_original():
    original, converted = accuracy.classifications(200)
    assert len(original) == 200
    assert 20 < original.sum() < 180
    assert (original == converted).sum() >= 194


def test_the_example_answers_its_question():
    command = [sys.executable, "-m", "examples.generate", "--max-new-tokens", "10"]
    assert "Paris" in subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
