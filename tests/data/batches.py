import torch


def everything(loader):
    return tuple(torch.cat(parts) for parts in zip(*loader, strict=True))


def same(first, second, atol=0.0):
    torch.testing.assert_close(everything(first), everything(second), rtol=0, atol=atol)
