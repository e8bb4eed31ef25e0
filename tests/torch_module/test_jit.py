import pytest
import torch

import gcomp


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracing")
def test_tracing_is_rejected_with_what_to_use_instead():
    model = gcomp.loads("group p4\nmodel Net(x: grid of trivial) { return relu(x) }").Net()
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(model, torch.ones(1, 1, 2, 2))
