"""A loss's gradient as one flat vector, which can be masked, projected or noised before the engine gets it."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


def loss_scales(dtype: torch.dtype) -> tuple[float, ...]:
    """In fp16 small gradients vanish, so the loss is scaled up, and tried again at a lower scale on overflow.

    Unlike with DeepSpeed's scaler no step is skipped, and the adapter stays in fp32.
    """
    return (2.0**12, 2.0**6, 1.0, 2.0**-6) if dtype == torch.float16 else (1.0,)


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def shaped(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]


def gradient(
    loss: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    last: bool = False,
    agreed: Callable[[bool], bool] = bool,
) -> Tensor:
    """0 for weights that the loss does not reach. `dtype` is the backbone's. The `last` frees the graph.

    `agreed` says whether the gradient is finite on every rank that has to repeat a pass along with this one.
    """
    if not loss.requires_grad:
        return flat(map(torch.zeros_like, weights))
    for scale in loss_scales(dtype):
        keep = not last or dtype == torch.float16
        vector = flat(torch.autograd.grad(loss * scale, weights, retain_graph=keep, materialize_grads=True))
        if dtype != torch.float16 or agreed(bool(vector.isfinite().all())):
            break
    return vector if scale == 1 else vector / scale
