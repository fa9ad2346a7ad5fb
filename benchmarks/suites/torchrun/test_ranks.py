import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def world():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(7))
def test_sum(number):
    """The three odd ones fail, on both ranks alike."""
    total = torch.tensor(number)
    dist.all_reduce(total)
    assert total == 2 * number + number % 2
