"""torch's two lookup layers, sparse by default and with a faster backward pass."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor, nn

from sparsewise.backends.pages import on_huge_pages
from sparsewise.nn import lookups


def _sparse_by_default(position: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return options if len(arguments) > position else {"sparse": True, **options}


UNDER_ADAPTER = "a PEFT adapter copies its sparse=True to a computed table, which takes no sparse gradient"


def yield_to_adapter(name: str, layer: Any) -> None:
    layer.sparse = False
    warnings.warn(f"{name} is dense from now on: {UNDER_ADAPTER}. It trains as in dense torch.", stacklevel=2)


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` whose gradient is sparse, with one stored row per distinct id.

    >>> import torch
    >>> table = Embedding(1000, 4)
    >>> table(torch.tensor([7, 7, 2])).sum().backward()
    >>> table.weight.grad._indices()
    tensor([[2, 7]])
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, *arguments: Any, **options: Any) -> None:
        super().__init__(
            num_embeddings, embedding_dim, *arguments, **_sparse_by_default(4, arguments, options)
        )

    def reset_parameters(self) -> None:
        on_huge_pages(self.weight)
        super().reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *arguments: Any, **options: Any) -> Any:
        return super().from_pretrained(embeddings, *arguments, **_sparse_by_default(5, arguments, options))

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Any:
        """Only by its name can a layer tell that PEFT has wrapped and frozen it."""
        if prefix.endswith(".base_layer") and self.sparse and not self.weight.requires_grad:
            yield_to_adapter(prefix, self)
        return super().named_modules(memo, prefix, remove_duplicate)

    def forward(self, input: Tensor) -> Tensor:
        return lookups.embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` whose gradient is sparse, with one stored row per distinct id, in every mode."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *arguments: Any, **options: Any) -> None:
        super().__init__(
            num_embeddings, embedding_dim, *arguments, **_sparse_by_default(4, arguments, options)
        )

    def reset_parameters(self) -> None:
        on_huge_pages(self.weight)
        super().reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *arguments: Any, **options: Any) -> Any:
        return super().from_pretrained(embeddings, *arguments, **_sparse_by_default(5, arguments, options))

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
