import pytest
import torch

PASSAGES = {
    "What do cats eat?": "Kittens are fed fish and meat.",
    "How do I bake bread?": "Knead the dough and put it in a hot oven.",
    "Where is the Louvre?": "The museum stands in the centre of Paris.",
    "Why is my program slow?": "Profile the code to find the costly function.",
    "When do leaves fall?": "Trees turn bare in autumn.",
    "Who won the match?": "The home team scored the only goal of the game.",
}


@pytest.fixture(scope="module")
def embed(load):
    tokenizer, model = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")

    def embed(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    return embed


@pytest.fixture(scope="module")
def score(load):
    kind = "AutoModelForSequenceClassification"
    tokenizer, model = load(kind, "cross-encoder/ms-marco-MiniLM-L6-v2")

    def score(query, texts):
        batch = tokenizer([query] * len(texts), texts, padding=True, return_tensors="pt")
        return model(**batch).logits[:, 0]

    return score


@pytest.mark.parametrize("query", PASSAGES)
def test_the_nearest_passage_answers(embed, query):
    nearness = embed([*PASSAGES.values()]) @ embed([query])[0]
    assert nearness.argmax() == [*PASSAGES].index(query)


@pytest.mark.parametrize("text", PASSAGES)
def test_padding_changes_nothing(embed, text):
    torch.testing.assert_close(embed([text, text * 4])[0], embed([text])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("query", PASSAGES)
def test_reranking_prefers_the_answer_to_noise(score, query):
    answer, noise = score(query, [f"{query} {PASSAGES[query]}", "Invoice 4711 is overdue."])
    assert answer > noise
