"""Real weights, from the Hugging Face hub. `make model-test` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import torch_gemm
from benchmarks import accuracy
from tests.support import each
from tests.support.publishers import by_llmcompressor

pytestmark = pytest.mark.pretrained


@each("name", accuracy.LANGUAGE_MODELS)
def test_perplexity_stays_near_the_originals(name):
    results = accuracy.perplexities(name, windows=2, variants=("unquantised", "fp8"), dtype="float32")
    assert results["unquantised"] == pytest.approx(results["original"], rel=0.005)
    assert results["fp8"] == pytest.approx(results["original"], rel=0.03)


@each("name", accuracy.LANGUAGE_MODELS)
def test_int4_is_no_worse_than_llmcompressor_s_plain_rounding(name):
    pytest.importorskip("llmcompressor")
    results = accuracy.perplexities(name, 2, ("int4_weight", "llmcompressor 128"), dtype="float32")
    assert results["original"] < results["int4_weight"] <= results["llmcompressor 128"]


def test_llmcompressor_s_checkpoint_has_that_package_s_perplexity(tmp_path):
    """In groups of 64, since it takes no short last one and the model is 576 wide."""
    name = accuracy.LANGUAGE_MODELS[0]
    write = by_llmcompressor(num_bits=4, type="int", strategy="group", group_size=64, symmetric=True)
    write(transformers.AutoModelForCausalLM.from_pretrained(name), tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(name)(accuracy.TEXT, return_tensors="pt").input_ids
    windows = ids[0, : 2 * accuracy.WINDOW].view(2, -1)
    theirs = accuracy.perplexity(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), windows)
    model = torch_gemm.from_pretrained(tmp_path, dtype="float32")
    assert model.model.layers[0].mlp.gate_up_proj.precision == "int4_weight"
    assert accuracy.perplexity(model, windows) == pytest.approx(theirs, rel=0.005)


def test_a_calibrated_int8_classifier_agrees_with_the_original():
    original, converted = accuracy.classifications(200)
    assert len(original) == 200
    assert 20 < original.sum() < 180
    assert (original == converted).sum() >= 194


def test_the_example_answers_its_question():
    command = [sys.executable, "-m", "examples.generate", "--max-new-tokens", "10"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "Paris" in output
    assert "tokens a second" in output
