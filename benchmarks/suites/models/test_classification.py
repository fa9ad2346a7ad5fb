import pytest
import torch

REVIEWS = {
    "A wonderful film.": "POSITIVE",
    "I loved every minute.": "POSITIVE",
    "The acting is superb.": "POSITIVE",
    "A dull, awful mess.": "NEGATIVE",
    "I want my money back.": "NEGATIVE",
    "The plot makes no sense.": "NEGATIVE",
}
PLACES = ["Paris", "Berlin", "Tokyo", "Canada", "Brazil", "Kenya"]


@pytest.fixture(scope="module")
def sentiment(load):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return load("AutoModelForSequenceClassification", name)


@pytest.fixture(scope="module")
def tagger(load):
    return load("AutoModelForTokenClassification", "dslim/bert-base-NER")


@pytest.mark.parametrize("review", REVIEWS)
def test_label(sentiment, review):
    tokenizer, model = sentiment
    logits = model(**tokenizer(review, return_tensors="pt")).logits
    assert model.config.id2label[int(logits.argmax())] == REVIEWS[review]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_batch_equals_its_members(sentiment, size):
    tokenizer, model = sentiment
    texts = [*REVIEWS][:size]
    together = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    apart = [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    torch.testing.assert_close(together, torch.cat(apart), atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", PLACES)
def test_a_place_is_tagged(tagger, place):
    tokenizer, model = tagger
    logits = model(**tokenizer(f"She moved to {place} last year.", return_tensors="pt")).logits
    assert "B-LOC" in [model.config.id2label[int(one)] for one in logits[0].argmax(-1)]
