import pytest
from fit.checkpoints import LAYER, LLAMA, OUTSIDE, write_config, write_tensors

WHOLE = 2 * (OUTSIDE + 4 * LAYER)
CACHED = 32  # the bytes of one token in one layer


@pytest.fixture
def serve(project, fit):
    def run(text, *args, config=LLAMA):
        write_config(project.root / "m", config)
        project.write("s.yaml", text)
        return fit("m", "--serving-config", "s.yaml", "--gpus", 4, *args)

    return run


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("model_kwargs: {intermediate_size: 16}", WHOLE - 4 * 1536),
        (
            "model_kwargs: {intermediate_size: 64, num_hidden_layers: 1}",
            2 * (OUTSIDE + LAYER + 1536),
        ),
        ("model_kwargs: {text_config: {num_hidden_layers: 1}}", 2 * (OUTSIDE + LAYER)),
        ("model_kwargs: {torch_dtype: float32}", 2 * WHOLE),
        ("model_kwargs: {quantization_config: {quant_method: fp8}}", WHOLE - 4 * 2304),
        ("quant_config: {quant_algo: FP8}", WHOLE - 4 * 2304),
        ("quantization: fp8", WHOLE - 4 * 2304),
        ("quantization: acme", None),
    ],
)
def test_it_changes_the_model(serve, text, size):
    assert serve(text).json["weight_bytes"] == size


def test_each_role_has_its_own_model(serve):
    text = """
        model_kwargs: {vocab_size: 500}
        context_servers: {model_kwargs: {intermediate_size: 16}}
        generation_servers: {num_instances: 1}
    """
    sizes = [one["weight_bytes"] for one in serve(text).json["workers"]]
    assert sizes == [WHOLE - 32_000 - 4 * 1536, WHOLE - 32_000]


def test_headers_hold_only_while_the_shapes_do(project, serve):
    path = project.root / "m/model.safetensors"
    write_tensors(path, {"layers.0.w.weight": ("BF16", 10, 10)})
    assert serve("model_kwargs: {rope_theta: 5, vocab_size: 1000}").json["weight_bytes"] == 200
    assert serve("model_kwargs: {vocab_size: 500}").json["weight_bytes"] == WHOLE - 32_000
    write_tensors(path, {"layers.0.w.weight": ("U8", 10, 10)})
    assert serve("model_kwargs: {vocab_size: 500}").json["min_weight_bytes"] is None


def test_a_key_must_reach_the_language_model(serve):
    config = {"model_type": "llama", "text_config": LLAMA}
    inner = serve("model_kwargs: {text_config: {vocab_size: 500}}", config=config)
    assert inner.json["weight_bytes"] == WHOLE - 32_000
    assert serve("model_kwargs: {vocab_size: 500}", config=config).json["min_weight_bytes"] is None


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("kv_cache_config: {max_attention_window: [10, 4096]}", 2 * 10 + 2 * 100),
        ("tensor_parallel_size: 4", 2 * 4 * 100),
        ("{tensor_parallel_size: 4, enable_attention_dp: true}", 4 * 100),
    ],
)
def test_it_changes_the_cache(serve, text, tokens):
    assert serve(text, "--tokens", 100).json["kv_cache_bytes"] == tokens * CACHED


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("speculative_config: {decoding_type: DraftTarget, speculative_model_dir: m}", "unknown"),
        ("speculative_config: {decoding_type: NGram}", "fits"),
        ("{tensor_parallel_size: 2, enable_attention_dp: true}", "unknown"),
        ("enable_attention_dp: true", "fits"),
        ("context_parallel_size: 2", "unknown"),
    ],
)
def test_weights_that_are_not_counted_allow_no_fit(serve, text, verdict):
    assert serve(text).json["verdict"] == verdict


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model_kwargs: {hidden_size: wide}", "with model_kwargs, hidden_size must be"),
        ("model_kwargs: {2026-01-01: 1}", "s.yaml:1: model_kwargs must hold"),
        ("kv_cache_config: {max_attention_window: [0]}", "s.yaml:1: max_attention_window must"),
    ],
)
def test_a_bad_value_is_refused(serve, text, said):
    assert said in serve(text).stderr
