import torch

from lightning_reg.data.paths import Opening
from lightning_reg.data.tables.header import Sought
from lightning_reg.data.tables.sources import read_table


def everything(loader):
    return tuple(torch.cat(parts) for parts in zip(*loader, strict=True))


def texts_of(source, wanted, **opening):
    table = read_table(source, Sought(wanted), Opening(**opening))
    return {name: table.cells(name).by_row() for name in table.columns}


def same(first, second, atol=0.0):
    torch.testing.assert_close(everything(first), everything(second), rtol=0, atol=atol)
