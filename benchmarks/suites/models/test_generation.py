import pytest

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}
PROMPTS = ["The weather today is", "translate English to German: Good morning.", "One, two,"]


@pytest.fixture(scope="module", params=MODELS)
def generate(request, load):
    tokenizer, model = load(MODELS[request.param], request.param)

    def generate(prompt, tokens=6, **options):
        batch = tokenizer(prompt, return_tensors="pt")
        options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        return model.generate(**batch, **options)[0, -tokens:].tolist()

    return generate


@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_cache_changes_nothing(generate, prompt):
    assert generate(prompt, use_cache=True) == generate(prompt, use_cache=False)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_shorter_answer_is_a_prefix(generate, prompt):
    assert generate(prompt)[:3] == generate(prompt, tokens=3)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_suppressed_token_is_absent(generate, prompt):
    (first,) = generate(prompt, tokens=1)
    assert first not in generate(prompt, suppress_tokens=[first])
