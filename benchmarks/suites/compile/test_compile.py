import torch


def test_a_compiled_model_equals_the_eager_one():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.LayerNorm(32))
    batch = torch.randn(8, 32)
    torch.testing.assert_close(torch.compile(model)(batch), model(batch), atol=1e-4, rtol=1e-4)
