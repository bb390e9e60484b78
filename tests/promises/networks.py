"""The code and the rows behind format-2/models/tokens and format-2/tokens.ckpt."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import derand_torch as dr

# Made by arithmetic, so that no library's random numbers can change them.
_ROW = torch.arange(120)[:, None]
_PLACE = torch.arange(6)
MASK = (_PLACE < 2 + _ROW % 5).long()
IDS = (1 + (_ROW * 7 + _PLACE * (3 + _ROW % 11)) % 19) * MASK


class Reader(nn.Module):
    """A trained head on frozen embeddings, summed where the mask is 1."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 16).requires_grad_(False)
        self.head = nn.Linear(16, 1)

    def forward(self, ids, mask):
        return self.head((self.words(ids) * mask[..., None]).sum(1))


class Moderator(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Reader()
        self.problem = dr.Problem(dr.demographic_parity(0.0))

    def training_step(self, batch, _):
        ids, mask, y, group = batch
        return self.problem(self.net(ids, mask), y, group)

    def test_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.head.parameters(), lr=0.2)


def loader():
    high = (IDS > 9).sum(1)
    y = 2 * high > MASK.sum(1)
    group = high + (IDS % 2).sum(1) > 4
    return DataLoader(TensorDataset(IDS, MASK, y, group), len(IDS))
