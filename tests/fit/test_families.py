import pytest
from fit.checkpoints import LARGE, LAYER, LLAMA, OUTSIDE, write_config

OTHER = LLAMA | {"model_type": "acme"}
# What the bound counts of it: one table, and in a layer two projections and 1.5 matrices.
TABLE, ATTENTION, DENSE = 16_000, 512, 768
EXPERTS = {"num_experts": 10, "moe_intermediate_size": 8}
SPARSE, ONE_EXPERT = 10 * 2 * 16 * 8, 192
CACHED = 2 * 2 * 4 * 2  # the bytes of one token in one layer


@pytest.mark.parametrize(
    ("changes", "parameters"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, OUTSIDE + 4 * LAYER),
        ({"architectures": ["Qwen2ForCausalLM"]}, OUTSIDE + 4 * (LAYER + 32)),
        ({"architectures": ["LlamaForSequenceClassification"]}, OUTSIDE - TABLE + 4 * LAYER),
        ({"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}, None),
        ({"architectures": ["LlamaForCausalLM"], "layer_types": ["mamba"] * 4}, None),
        ({"architectures": ["LlamaForCausalLM"], "intermediate_size": [32, 8, 8, 8]}, None),
    ],
)
def test_a_family_is_known_by_its_architecture(project, fit, changes, parameters):
    answer = fit(write_config(project.root / "m", OTHER | changes)).json
    assert answer["parameters"] == parameters
    assert answer["verdict"] == ("fits" if parameters else "unknown")


def test_a_config_that_omits_its_kv_heads_has_those_of_its_family(project, fit):
    config = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    for family, heads in (("llama", 16), ("mistral", 8)):
        model = write_config(project.root / "m", config, model_type=family, num_attention_heads=16)
        assert fit(model, "--tokens", 1).json["kv_cache_bytes"] == 4 * 2 * heads * 2


def test_embeddings_that_are_both_tied_and_not_give_a_bound(project, fit):
    config = LLAMA | {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}
    answer = fit(write_config(project.root / "m", config)).json
    assert (answer["parameters"], answer["min_parameters"]) == (None, OUTSIDE - TABLE + 4 * LAYER)


def block(ffn, **attention):
    return {"attention": {"n_heads_in_group": 2} | attention, "ffn": ffn}


BLOCKS = [
    block({"ffn_mult": 3}),
    block({"ffn_mult": 3}, no_op=True),
    block({"ffn_mult": 3, "replace_with_linear": True}, window_length=10),
    {"block_type": "new"},
]


@pytest.mark.parametrize(
    ("changes", "attending", "rest", "kept"),
    [
        ({}, 4, 4 * DENSE, 400),
        ({"tie_word_embeddings": False}, 4, 4 * DENSE + TABLE, 400),
        ({"sliding_window": 10}, 4, 4 * DENSE, 40),
        ({"num_key_value_heads": None}, 4, 4 * DENSE, 200),
        ({"num_kv_shared_layers": 2}, 4, 4 * DENSE, 0),
        ({"intermediate_size": [32, 32, 16, 16]}, 4, 3 * DENSE, 400),
        (EXPERTS, 4, 4 * SPARSE, 400),
        (EXPERTS | {"first_k_dense_replace": 1}, 4, 3 * SPARSE + ONE_EXPERT, 400),
        (EXPERTS | {"first_k_dense_replace": "1"}, 4, 3 * SPARSE + ONE_EXPERT, 400),
        ({"num_experts": 10, "expert_width": 8}, 4, 4 * SPARSE, 400),
        ({"num_local_experts": 10}, 4, 16 * SPARSE, 400),
        ({"n_routed_experts": 10}, 4, 0, 400),
        (EXPERTS | {"moe_layer_freq": [0, 0, 0, 1]}, 4, SPARSE + 3 * ONE_EXPERT, 400),
        (EXPERTS | {"interleave_moe_layer_step": 2}, 4, 2 * SPARSE + 2 * ONE_EXPERT, 400),
        (EXPERTS | {"moe_latent_size": 8}, 4, 2 * SPARSE, 400),
        (EXPERTS | {"enable_moe_block": False}, 4, 4 * ONE_EXPERT, 400),
        (EXPERTS | {"acme_moe_every": 3}, 4, 4 * ONE_EXPERT, 400),
        (EXPERTS | {"hybrid_override_pattern": "M*E-"}, 1, SPARSE + ONE_EXPERT, 100),
        ({"layers_block_type": ["mamba", "mamba", "attention", "mlp"]}, 1, DENSE, 100),
        ({"layer_types": ["linear_attention"] * 3 + ["full_attention"]}, 1, 4 * DENSE, 100),
        ({"layer_types": ["acme"] * 3 + ["full_attention"]}, 1, DENSE, 100),
        ({"attn_layer_period": 8}, 0, 4 * DENSE, 0),
        ({"block_configs": BLOCKS}, 2, 2 * DENSE, 110),
        ({"per_layer_config": {"01": {"skip": ["mlp"]}, "2": {"d_ff": 16}}}, 3, 2.5 * DENSE, 300),
        ({"num_hidden_groups": 1}, 0, 0, 0),
        ({"share_layers": True}, 0, 0, 0),
    ],
)
def test_the_bound_counts_only_what_a_config_proves(project, fit, changes, attending, rest, kept):
    answer = fit(write_config(project.root / "m", OTHER | changes), "--tokens", 100).json
    least = TABLE + attending * ATTENTION + rest
    assert (answer["min_parameters"], answer["min_weight_bytes"]) == (least, 2 * least)
    assert answer["min_kv_cache_bytes"] == kept * CACHED
    assert [answer[key] for key in ("parameters", "weight_bytes", "kv_cache_bytes")] == [None] * 3
    assert answer["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("inner", "least"),
    [(LLAMA, OUTSIDE - TABLE + 4 * LAYER), (OTHER, TABLE + 4 * (ATTENTION + DENSE))],
)
def test_a_multimodal_model_is_at_least_its_language_model(project, fit, inner, least):
    config = {"model_type": "acme_vl", "hidden_size": 4096, "text_config": inner}
    answer = fit(write_config(project.root / "m", config)).json
    assert (answer["parameters"], answer["min_parameters"]) == (None, least)


def test_a_bound_gains_nothing_from_layers_that_its_config_lacks(project, fit):
    model = write_config(project.root / "m", OTHER)
    for layers, counted in ((1, 1), (9, 4)):
        least = fit(model, "--layers", layers).json["min_parameters"]
        assert least == TABLE + counted * (ATTENTION + DENSE)


def test_a_bound_proves_that_a_model_cannot_fit_and_promises_no_remedy(project, fit):
    model = write_config(project.root / "m", LARGE, model_type="acme", num_hidden_layers=100)
    answer = fit(model)
    assert (answer.status, answer.json["verdict"], answer.json["remedies"]) == (1, "cannot_fit", [])
    text = project("fit", "--model", "m", "--gpu", "L40S").stdout
    assert "at least 81.27 GiB of weights (a lower bound from config.json)" in text
    assert "Cannot fit: 1 worker x at least 81.27 GiB" in text
    assert fit(model, "--gpus", 8, "--tp", 8).json["verdict"] == "unknown"
