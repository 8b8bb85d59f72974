"""torch's two lookup layers, sparse by default and with a faster backward pass."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsewise.backends.pages import on_huge_pages
from sparsewise.nn import lookups


def _sparse_by_default(position: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return options if len(arguments) > position else {"sparse": True, **options}


def is_set_sparse(layer: nn.Module) -> bool:
    """What its `sparse` was set to, even if it is frozen now."""
    return layer.__dict__["sparse"]


class _OurLayer(nn.Module):
    """What both layers change in torch's."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *arguments: Any, **options: Any) -> None:
        options = _sparse_by_default(4, arguments, options)
        super().__init__(num_embeddings, embedding_dim, *arguments, **options)

    def reset_parameters(self: Any) -> None:
        on_huge_pages(self.weight)
        super().reset_parameters()  # type: ignore[misc]

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *arguments: Any, **options: Any) -> Any:
        options = _sparse_by_default(5, arguments, options)
        return super().from_pretrained(embeddings, *arguments, **options)  # type: ignore[misc]

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"TorchScript cannot follow sparsewise.{type(self).__name__}. Script sparsewise.plain(model)."
        )


class _SparseWhileTrained(nn.Embedding):
    """Adapters such as PEFT's freeze a layer, and copy its `sparse` to a table that takes no sparse gradient."""

    __jit_unused_properties__ = ["sparse"]  # noqa: RUF012
    _is_sparse = True  # the compiler cannot read an entry of `__dict__` that a property hides

    @property
    def sparse(self) -> bool:
        weight = self._parameters.get("weight")
        return self._is_sparse and (weight is None or weight.requires_grad)

    @sparse.setter
    def sparse(self, sparse: bool) -> None:
        self.__dict__["sparse"] = self._is_sparse = sparse

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_is_sparse": state["sparse"]})


class Embedding(_OurLayer, _SparseWhileTrained):
    """`torch.nn.Embedding` whose gradient is sparse, with one stored row per distinct id.

    >>> import torch
    >>> table = Embedding(1000, 4)
    >>> table(torch.tensor([7, 7, 2])).sum().backward()
    >>> table.weight.grad._indices()
    tensor([[2, 7]])
    """

    def forward(self, input: Tensor) -> Tensor:
        return lookups.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self._is_sparse,
        )


class SparsifiedEmbedding(_SparseWhileTrained):
    """What `sparsify` makes of torch's layer, whose sparse gradient fails on jagged ids. Its copies are torch's."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript skips only a block of its own
            if getattr(input, "layout", None) is torch.jagged:
                return Embedding.forward(self, input)  # type: ignore[arg-type]
        return F.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )

    def _get_name(self) -> str:
        return "Embedding"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (nn.Embedding,), self.__getstate__()


class EmbeddingBag(_OurLayer, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` whose gradient is sparse, with one stored row per distinct id, in every mode."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return lookups.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
