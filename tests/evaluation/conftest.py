import pytest


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Beside another test process, torch's threads would spend their time waiting for each other."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
