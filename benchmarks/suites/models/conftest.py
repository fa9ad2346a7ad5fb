import pytest
import torch
import transformers


@pytest.fixture(scope="session")
def load():
    def load(kind, name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return tokenizer, getattr(transformers, kind).from_pretrained(name).eval()

    return load


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield
