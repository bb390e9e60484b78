import pytest
import torch

from derand_torch.training.sparse_rows import attach_sparse_form, product


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_batch_with_a_sparse_form_gives_the_dense_scores_and_gradients(outputs):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(4000, 80, generator=random) * (torch.rand(4000, 80, generator=random) < 0.05)
    weight = torch.randn(outputs, 80, generator=random).requires_grad_()
    attach_sparse_form(x)
    sparse, dense = product(x, weight), x @ weight.T
    assert "Sparse" in sparse.grad_fn.name()
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().mean(), weight) for each in (sparse, dense)))
