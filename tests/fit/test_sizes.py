import csv
import json
import os

import pytest
from fit.checkpoints import LAYER, LLAMA, OUTSIDE, framed, write_config, write_tensors
from harness import CORPUS, needs_corpus

MODELS = CORPUS / "models"
TENSORS = {
    "embed_tokens.weight": ("F32", 10, 4),
    "layers.0.w.weight": ("BF16", 4, 4),
    "layers.1.w.weight": ("BF16", 4, 4),
}


def sizes(answer):
    return answer.json["parameters"], answer.json["weight_bytes"]


@needs_corpus
def test_formulas_give_the_published_sizes(fit):
    for row in csv.DictReader((MODELS / "expected.csv").read_text().splitlines()):
        answer = fit(MODELS / row["name"])
        if row["name"] in ("gpt2", "t5-small"):
            assert (answer.status, answer.json["verdict"]) == (0, "unknown")
            continue
        assert answer.json["parameters"] == int(row["parameters"]), row["name"]
        if row["name"] == "DeepSeek-V3":  # the published bytes include an optional layer
            assert 0.97 < answer.json["weight_bytes"] / int(row["bytes"]) < 1
        elif row["bytes"]:
            assert answer.json["weight_bytes"] == int(row["bytes"]), row["name"]


@needs_corpus
def test_a_latent_cache_is_copied_to_each_rank(fit):
    model = MODELS / "DeepSeek-V3-Lite"
    assert sizes(fit(model, "--layers", 4)) == (3_503_215_320, 7_006_430_640)
    for tp in (1, 4):
        assert fit(model, "--tokens", 1, "--tp", tp).json["kv_cache_bytes"] == 34_560 * tp


@pytest.mark.parametrize(
    ("changes", "args", "bits"),
    [
        ({"torch_dtype": "float32"}, ["--dtype", "bfloat16"], 16),
        ({}, ["--dtype", "fp8"], 8),
        ({"quantization_config": {"quant_method": "fp8"}}, ["--dtype", "bfloat16"], 8),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, [], 4),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, [], 4.5),
    ],
)
def test_quantisation_reaches_only_the_layers_matrices(project, fit, changes, args, bits):
    answer = fit(write_config(project.root / "m", **changes), *args)
    assert sizes(answer) == (OUTSIDE + 4 * LAYER, 2 * (OUTSIDE + 4 * 32) + 4 * 2304 * bits / 8)


def test_tied_embeddings_and_a_layer_override(project, fit):
    model = write_config(project.root / "m", tie_word_embeddings=True)
    for layers in (1, 6):
        assert fit(model, "--layers", layers).json["parameters"] == 16_016 + layers * LAYER


def test_the_cache_follows_heads_windows_and_type(project, fit):
    def cached(*args, **changes):
        model = write_config(project.root / "m", **changes)
        return fit(model, "--tokens", 100, *args).json["kv_cache_bytes"]

    whole = 100 * 4 * (2 * 2 * 4) * 2
    assert cached() == cached("--tp", 2) == whole
    assert cached("--tp", 4) == 2 * whole
    assert cached("--kv-dtype", "fp8") == cached(sliding_window=50) == whole / 2
    assert cached(sliding_window=50, use_sliding_window=False) == whole


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "mamba"}, {"vocab_size": None}, {"quantization_config": {"quant_method": "x"}}],
)
def test_what_has_no_formula_is_unknown(project, fit, changes):
    answer = fit(write_config(project.root / "m", **changes))
    assert (answer.status, answer.json["verdict"], *sizes(answer)) == (0, "unknown", None, None)


def test_headers_come_before_the_formula_and_leave_out_what_is_not_loaded(project, fit):
    keys = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "tie_word_embeddings": True}
    model = write_config(project.root / "m", **keys)
    extras = {
        "lm_head.weight": ("F32", 10, 4),
        "layers.0.attn.bias": ("F32", 1, 1, 8, 8),
        "layers.2.w.weight": ("BF16", 4, 4),
    }
    write_tensors(model / "model.safetensors", TENSORS | extras)
    write_tensors(model / "consolidated.safetensors", {"again": ("F32", 99)})
    assert sizes(fit(model)) == (72, 224)
    assert sizes(fit(model, "--layers", 1)) == (56, 192)
    assert sizes(fit(model, "--dtype", "float16")) == (72, 144)


def test_shards_count_only_when_all_are_there_and_the_index_total_never(project, fit):
    model = write_config(project.root / "m")
    files = {name: f"part{at}.safetensors" for at, name in enumerate(TENSORS)}
    index = {"metadata": {"total_size": 10**15}, "weight_map": files}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, file in files.items():
        assert fit(model).json["basis"] == "config.json"
        write_tensors(model / file, {name: TENSORS[name]})
    assert sizes(fit(model)) == (72, 224)
    (model / "part0.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert fit(model).json["basis"] == "config.json"


def test_packed_weights_take_their_parameters_from_the_formula(project, fit):
    model = project.root / "m"
    write_tensors(model / "model.safetensors", {"layers.0.w.qweight": ("I32", 8)})
    assert sizes(fit(model)) == (None, 32)
    write_config(model, num_hidden_layers=1)
    assert sizes(fit(model)) == (OUTSIDE + LAYER, 32)


def test_models_are_found_in_listed_folders_and_in_the_hub_cache(project, fit, hub, monkeypatch):
    assert fit("acme/tiny").status == 2
    monkeypatch.setenv("TESTYARD_MODELS", str(project.trace))
    write_config(project.trace / "acme/tiny")
    assert fit("acme/tiny").json["basis"] == "config.json"
    cached = hub / "models--acme--tiny"
    write_tensors(cached / "blobs/1", TENSORS)
    for folder in ("refs", "snapshots/abc123"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("abc123")
    (cached / "snapshots/abc123/model.safetensors").symlink_to("../../blobs/1")
    assert sizes(fit("acme/tiny")) == sizes(fit("acme/tiny@abc123")) == (72, 224)


def one_tensor(*offsets):
    tensor = {"dtype": "U8", "shape": [4], "data_offsets": offsets}
    return framed(json.dumps({"a": tensor}).encode())


@pytest.mark.parametrize(
    ("start", "size", "said"),
    [
        (b"", 0, "than the file holds"),
        (b"\xff" * 8, 64, "than the file holds"),
        ((1 << 30).to_bytes(8, "little"), 1 << 31, "than the format allows"),
        (framed(b"[1]"), 64, "no JSON table"),
        (framed(b'{"a":' + b"[" * 5000), 6000, "no JSON table"),
        (one_tensor(-1, 4), 200, "no JSON table"),
        (one_tensor(8, 4), 200, "overlap"),
        (one_tensor(0, 1 << 40), 200, "before its last tensor"),
    ],
    ids=range(8),
)
def test_a_damaged_header_is_refused(project, fit, start, size, said):
    path = write_config(project.root / "m") / "model.safetensors"
    path.write_bytes(start)
    os.truncate(path, size)
    answer = fit("m")
    assert answer.status == 2
    assert "m/model.safetensors: " in answer.stderr
    assert said in answer.stderr


@pytest.mark.parametrize("value", ["4", 0, -1, 10**9, True])
def test_a_bad_config_value_is_refused_with_its_line(project, fit, value):
    write_config(project.root / "m", num_hidden_layers=value)
    line = list(LLAMA).index("num_hidden_layers") + 2
    assert f"m/config.json:{line}: num_hidden_layers must be" in fit("m").stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["DeepseekV3ForCausalLMNextN"]},
        {"architectures": ["EagleLlamaForCausalLM"]},
        {"architectures": ["LlamaForCausalLM"], "medusa_num_heads": 3},
    ],
)
def test_a_draft_is_sized_only_by_its_checkpoint(project, fit, changes):
    model = write_config(project.root / "m", **changes, num_nextn_predict_layers=1)
    answer = fit(model).json
    assert (answer["verdict"], answer["min_weight_bytes"]) == ("unknown", None)
    write_tensors(model / "model.safetensors", {"model.layers.4.w.weight": ("BF16", 4, 4)})
    assert sizes(fit(model)) == (16, 32)


def test_a_file_with_a_part_of_the_model_is_not_its_checkpoint(project, fit):
    model = write_config(project.root / "m")
    write_tensors(model / "value_head.safetensors", {"v.weight": ("F32", 1, 16)})
    assert fit(model).json["parameters"] == OUTSIDE + 4 * LAYER
    (model / "value_head.safetensors").unlink()
    write_tensors(model / "tiny-4bit.safetensors", TENSORS)
    assert sizes(fit(model)) == (72, 224)


@pytest.mark.parametrize(
    ("named", "args", "size"),
    [("float32", [], 400), ("bfloat16", [], 200), ("bfloat16", ["--dtype", "int4"], 50)],
)
def test_stored_floats_count_in_the_type_in_which_they_load(project, fit, named, args, size):
    model = write_config(project.root / "m", torch_dtype=named)
    write_tensors(model / "model.safetensors", {"single_blocks.0.w.weight": ("F32", 10, 10)})
    assert sizes(fit(model, *args)) == (100, size)
