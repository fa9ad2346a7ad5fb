import json

import pytest
from fit.checkpoints import LARGE, LAYER, LLAMA, OUTSIDE, write_config, write_tensors

from testyard.fit.models import ModelFinder

MATRICES, TABLE = 4 * 2304, 16_000
WHOLE = 2 * (OUTSIDE + 4 * LAYER)
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
CACHED = 4 * 2 * 2 * 4  # the elements of one token


def weight_bytes(bits, tables=0):
    """With the layers' matrices and so many of the two tables in these bits."""
    return WHOLE - (MATRICES + tables * TABLE) * (16 - bits) / 8


def in_config(**keys):
    return {"quantization_config": keys}


def compressed(bits, **keys):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int"}}
    group["input_activations"] = {"num_bits": 2}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}} | keys


def modelopt(**keys):
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": keys}}


@pytest.fixture
def declare(project):
    """A key that names a file is written to that file, and any other to the config."""

    def write(declared, config=LLAMA):
        files = {name: values for name, values in declared.items() if "." in name}
        keys = {key: value for key, value in declared.items() if key not in files}
        model = write_config(project.root / "m", config | keys)
        for name, values in files.items():
            (model / name).write_text(json.dumps(values))
        return model

    return write


@pytest.mark.parametrize(
    ("declared", "bits", "tables"),
    [
        ({"compression_config": compressed(8, ignore=["lm_head"])}, 8, 0),
        ({"compression_config": compressed(8, format="int-quantized")}, 8, 1),
        ({"text_config": in_config(quant_method="fp8", fmt="e4m3")}, 8, 0),
        ({"quantize_config.json": {"quant_method": "gptq", "bits": 3}}, 3, 0),
        ({"quantize_config.json": {"bits": 4, "group_size": 128}}, 4, 1),
        ({"quant_config.json": {"w_bit": 4, "version": "GEMM"}}, 4, 1),
        ({"quantization_config.json": {"quant_method": "auto-round", "bits": 2}}, 2, 1),
        ({"params.json": {"dim": 16, "quantization": {"qformat_weight": "fp8_e4m3"}}}, 8, 0),
        ({"quantization": {"group_size": 64, "bits": 4}}, 4.5, 2),
        ({"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}, 4.25, 2),
        (in_config(quant_method="gptq", bits=4, group_size=32), 4.5, 0),
        (in_config(quant_method="gptq", bits=4, group_size=-1), 4, 0),
        (in_config(quant_method="awq", bits=4, group_size=128), 4.125, 0),
        (in_config(**BNB, bnb_4bit_use_double_quant=True), 4.125, 0),
        (in_config(**BNB, bnb_4bit_use_double_quant=False), 4.5, 0),
        ({"quantization_bit": 4}, 4, 1),
        ({"torch_dtype": "float8_e4m3fn"}, 8, 2),
        (in_config(quant_method="gptq", bits=4, lm_head=True), 4, 1),
        (
            in_config(quant_method="bitsandbytes", load_in_8bit=True, bnb_4bit_quant_type="fp4"),
            8,
            0,
        ),
        (in_config(quant_method="hqq", quant_config={"weight_quant_params": {"nbits": 2}}), 2, 1),
        (in_config(quant_method="quanto", weights="int2"), 2, 1),
        (in_config(quant_method="quark", global_quant_config={"weight": {"dtype": "fp4"}}), 4, 1),
        (in_config(quant_method="fp8", store_dtype="mxfp4"), 4.25, 0),
        (modelopt(quant_algo="W4A8_AWQ"), 4, 0),
        (modelopt(quant_algo="W4A16_NVFP4", group_size=32), 4.25, 0),
        (modelopt(quant_algo="NVFP4") | in_config(quant_method="fp8"), 4.5, 0),
        (modelopt(quant_algo=None, kv_cache_quant_algo="FP8"), 16, 0),
        (in_config() | {"quantization_bit": 0, "expert_dtype": "bfloat16"}, 16, 0),
    ],
)
def test_weights_take_the_narrowest_width_that_is_declared(declare, fit, declared, bits, tables):
    assert fit(declare(declared)).json["min_weight_bytes"] == weight_bytes(bits, tables)


MIXED = {"a.self_attn": {"quant_algo": "FP8"}, "a.mlp": {"quant_algo": "NVFP4"}}


@pytest.mark.parametrize(
    ("declared", "bits"),
    [
        (modelopt(quant_algo="MIXED_PRECISION", quantized_layers=MIXED), 4.5),
        (modelopt(quant_algo="MIXED_PRECISION") | {"quant_cfg.json": {"layers": MIXED}}, 4.5),
        (modelopt(quant_algo="FP8", exclude_modules=["lm_head", "model.layers.0*"]), 8),
        (in_config(quant_method="fp8") | {"expert_dtype": "fp4"}, 4),
        (in_config(quant_method="gptq", bits=8, dynamic={"+:.*mlp.*": {"bits": 2}}), 2),
        ({"dtypes.json": {"a.mlp.weight": "MXFP4", "a.attn.weight": "BF16"}}, 4.25),
    ],
)
def test_mixed_precision_gives_a_bound_and_never_fits(declare, fit, declared, bits):
    answer = fit(declare(declared)).json
    assert (answer["verdict"], answer["weight_bytes"]) == ("unknown", None)
    assert answer["parameters"] == OUTSIDE + 4 * LAYER
    assert answer["min_weight_bytes"] == weight_bytes(bits)


@pytest.mark.parametrize(
    "declared",
    [
        in_config(quant_method="aqlm", nbits_per_codebook=16),
        in_config(quant_method="acme_fp8"),
        in_config(quant_method="fp8", routed_experts_quant_method="ternary"),
        in_config(quant_method="gptq") | {"expert_dtype": "bfloat16"},
        in_config(quant_method="gptq", bits=4, checkpoint_format="marlin_24"),
        in_config(levels=3),
        {"compression_config": compressed(8, sparsity_config={"format": "sparse-24-bitmask"})},
        {"quantization_config": True},
        {"quantization": "q4_k_m"},
        {"acme_quantizer": {"codebook": 256}},
        {"expert_dtype": "ternary"},
        {"torch_dtype": "ternary"},
        modelopt(quant_algo="MIXED_PRECISION", kv_cache_quant_algo="FP8"),
        modelopt(quant_algo="LUT_B"),
        {"quantization_map.json": {}},
        {"model.gguf": ""},
        {"model.onnx": ""},
        {"model.safetensors.index.json": {"weight_map": {"a.qweight": "absent.safetensors"}}},
    ],
)
def test_what_is_not_understood_leaves_no_test_out(declare, fit, declared):
    answer = fit(declare(declared, LARGE), "--workers", 100)
    assert (answer.status, answer.json["verdict"]) == (0, "unknown")
    assert answer.json["min_weight_bytes"] is None
    assert "quantisation" in answer.json["reason"]


@pytest.mark.parametrize(
    ("declared", "bits"),
    [
        (modelopt(quant_algo="FP8", kv_cache_quant_algo="FP8"), 8),
        (modelopt(quant_algo="FP8", kv_cache_quant_algo="NVFP4"), 4),
        (modelopt(quant_algo="FP8", kv_cache_quant_algo=None), 16),
        (in_config(quant_algo="FP8", kv_cache_scheme="FP8"), 8),
        (in_config(quant_method="compressed-tensors", kv_cache_scheme={"num_bits": 8}), 8),
        (in_config(kv_cache_quant_config={"*k_proj": {"output_tensors": {"dtype": "int4"}}}), 4),
        ({"kv_cache_dtype": "fp8_e5m2"}, 8),
        ({"kv_cache_dtype": "auto"}, 16),
        ({"fp8_kv_cache": True}, 8),
    ],
)
def test_the_cache_takes_its_declared_width_unless_one_is_given(declare, fit, declared, bits):
    model = declare(declared)
    assert fit(model, "--tokens", 8).json["kv_cache_bytes"] == CACHED * bits
    assert fit(model, "--tokens", 8, "--kv-dtype", "fp32").json["kv_cache_bytes"] == CACHED * 32


@pytest.mark.parametrize("scheme", ["TURBO", {"type": "lattice"}])
def test_a_cache_that_is_not_understood_weighs_nothing(declare, fit, scheme):
    model = declare(in_config(quant_method="fp8", kv_cache_scheme=scheme))
    answer = fit(model, "--tokens", 1 << 40).json
    assert (answer["verdict"], answer["kv_cache_bytes"]) == ("unknown", None)
    assert fit(model).json["verdict"] == "fits"


@pytest.mark.parametrize(("name", "bits"), [("fp8_e4m3", 8), ("auto", 16), ("turbo", 4)])
def test_a_serving_config_may_spell_the_caches_type_its_own_way(project, declare, fit, name, bits):
    (project.root / "serve.yaml").write_text(f"kv_cache_config: {{dtype: {name}}}")
    answer = fit(declare({}), "--tokens", 8, "--serving-config", "serve.yaml")
    assert answer.json["kv_cache_bytes"] == CACHED * bits


def test_a_dtype_does_not_widen_what_is_quantised(declare, fit):
    model = declare(in_config(quant_method="awq", bits=4))
    assert fit(model, "--dtype", "fp8").json["weight_bytes"] == weight_bytes(4)


def test_a_config_that_is_named_itself_has_the_files_beside_it(declare, fit):
    model = declare(modelopt(quant_algo="FP8"))
    assert fit(model / "config.json").json["weight_bytes"] == weight_bytes(8)
    for file in list(model.iterdir()):
        file.rename(model / f"acme_{file.name}")
    assert fit(model / "acme_config.json").json["weight_bytes"] == weight_bytes(8)


def test_a_file_beside_a_config_may_not_lead_out_of_a_confined_tree(project, declare):
    model = declare({})
    finder = ModelFinder([project.root], {}, tree=model)
    assert finder.find("m/config.json") == model / "config.json"
    (project.root / "outside.json").write_text("{}")
    (model / "quant_config.json").symlink_to(project.root / "outside.json")
    assert finder.find("m/config.json") is None


def test_headers_give_the_weights_and_the_declaration_gives_the_cache(declare, fit):
    model = declare(modelopt(quant_algo="INT8", kv_cache_quant_algo="FP8"))
    write_tensors(model / "model.safetensors", {"layers.0.w.weight": ("U8", 10, 10)})
    answer = fit(model, "--tokens", 1).json
    assert (answer["weight_bytes"], answer["kv_cache_bytes"]) == (100, CACHED)


@pytest.mark.parametrize(("method", "least"), [("fp8", weight_bytes(8)), ("acme", None)])
def test_floats_that_are_quantised_on_loading_do_not_count_as_stored(declare, fit, method, least):
    model = declare(in_config(quant_method=method))
    write_tensors(model / "model.safetensors", {"layers.0.w.weight": ("BF16", WHOLE // 2)})
    answer = fit(model).json
    assert (answer["verdict"], answer["min_weight_bytes"]) == ("unknown", least)
