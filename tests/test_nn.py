import pytest
import torch
from support import DEVICE, randn

import megawatt


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("name", megawatt.nn.__all__)
@pytest.mark.parametrize("options", [{"normalized_shape": 8}, {"normalized_shape": (3, 8), "eps": 0.1}], ids=str)
def test_a_module_stands_in_for_its_counterpart(name, options):
    ours, theirs = (getattr(package, name)(**options, device=DEVICE) for package in (megawatt.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(2, 3, 8) * 1e-3
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match=r"must have shape .*got \[2, 3, 7\]"):
        ours(x[..., :7])
