"""A timm ViT, run with PViT's prior token and ViPER's position shuffle."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from pvit.errors import PvitError
from pvit.networks.spec import PriorToken

QUERY, KEY, VALUE = range(3)


def is_plain_vit(model: Any, size: int) -> bool:
    """Whether `model` is a timm ViT for this size, of standard blocks, read at its class token."""
    if type(model) is not VisionTransformer:
        return False
    standard = all(
        type(block) is Block
        and type(block.attn) is Attention
        and getattr(block.attn, "gate", None) is None
        for block in model.blocks
    )
    fixed_grid = model.pos_embed is not None and model.patch_embed.img_size == (size, size)
    return standard and fixed_grid and model.global_pool == "token"


class ViTBody(nn.Module):
    """Normalised pixels (N, 3, H, W) to the class token's features (N, D).

    With `token`, it is PViT (arXiv 2410.20631): `α · W · softmax(prior_logits)` is appended to
    the sequence, with no position embedding.
    """

    def __init__(self, vit: VisionTransformer, token: PriorToken | None, classes: int) -> None:
        super().__init__()
        self.vit = vit
        self.token = token
        if token:
            self.prior_projection = nn.Linear(classes, vit.embed_dim, bias=False)

    def forward(self, pixels: Tensor, prior_logits: Tensor | None = None) -> Tensor:
        return self.finish(self.embed(pixels), self.prior_token(prior_logits))

    def positions(self, permutation: Tensor | None = None) -> Tensor:
        """The position embeddings (1, T, D). In training, the patches' follow `permutation`."""
        table = self.vit.pos_embed
        if permutation is None or not self.training:
            return table
        fixed = table.shape[1] - self.vit.patch_embed.num_patches
        return torch.cat([table[:, :fixed], table[:, fixed:][:, permutation]], dim=1)

    def embed(self, pixels: Tensor, permutation: Tensor | None = None) -> Tensor:
        """The tokens (N, T, D) that enter the first block."""
        vit = self.vit
        patches, positions = vit.patch_embed(pixels).flatten(1, -2), self.positions(permutation)
        learnt = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix = torch.cat(learnt, dim=1).expand(patches.shape[0], -1, -1)
        if vit.no_embed_class:
            return vit.norm_pre(torch.cat([prefix, patches + positions], dim=1))
        return vit.norm_pre(torch.cat([prefix, patches], dim=1) + positions)

    def prior_token(self, prior_logits: Tensor | None) -> Tensor | None:
        """(N, 1, D), or None for a plain ViT."""
        if self.token is None:
            return None
        if prior_logits is None:
            raise PvitError("PViT needs its prior's logits for each image.")
        return self.token.alpha * self.prior_projection(prior_logits.softmax(dim=1))[:, None]

    def advance(
        self, tokens: Tensor, start: int, stop: int, prior_token: Tensor | None = None
    ) -> Tensor:
        """Run the blocks from `start` up to `stop`, and give what enters block `stop`."""
        for index in range(start, stop + 1):
            if self.token and prior_token is not None and index == self.token.block:
                tokens = torch.cat([tokens, prior_token.to(tokens.dtype)], dim=1)
            if index < stop:
                tokens = self.vit.blocks[index](tokens)
        return tokens

    def finish(self, tokens: Tensor, prior_token: Tensor | None = None, start: int = 0) -> Tensor:
        """Features from the tokens that enter block `start`.

        The head reads only the class token, so the last block computes no other. The value
        projection is linear, so each head mixes the tokens first and projects one vector.
        """
        block = self.vit.blocks[-1]
        tokens = self.advance(tokens, start, len(self.vit.blocks) - 1, prior_token)
        normed = block.norm1(tokens)
        mixed = self._project(self._class_attention(normed) @ normed, VALUE)
        # The diagonal of (N, heads, heads, d). OpenVINO has neither `diagonal` nor `mT`.
        mixed = mixed.flatten(1, 2)[:, :: mixed.shape[1] + 1].flatten(1)
        first = tokens[:, 0] + block.ls1(block.attn.proj(block.attn.norm(mixed)))
        first = first + block.ls2(block.mlp(block.norm2(first)))
        return self.vit.fc_norm(self.vit.norm(first))

    def attention(self, pixels: Tensor, prior_logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """The class token's attention in the last block, averaged over the heads.

        Gives the patches' shares (N, rows, columns) and the prior token's share (N,).
        """
        last = len(self.vit.blocks) - 1
        tokens = self.advance(self.embed(pixels), 0, last, self.prior_token(prior_logits))
        shares = self._class_attention(self.vit.blocks[-1].norm1(tokens)).mean(dim=1)
        start = self.vit.num_prefix_tokens
        stop = start + self.vit.patch_embed.num_patches
        patches = shares[:, start:stop].unflatten(1, self.vit.patch_embed.grid_size)
        return patches, shares[:, stop:].sum(dim=1)

    def _class_attention(self, normed: Tensor) -> Tensor:
        """The class token's shares (N, heads, T) in the last block, from its normalised input."""
        attention = self.vit.blocks[-1].attn
        query = attention.q_norm(self._project(normed[:, :1], QUERY))
        keys = attention.k_norm(self._project(normed, KEY))
        return (query.float() * attention.scale * keys).sum(dim=3).transpose(1, 2).softmax(dim=2)

    def _project(self, tokens: Tensor, part: int) -> Tensor:
        """The last block's queries, keys or values (N, T, heads, d)."""
        attention = self.vit.blocks[-1].attn
        weight, bias = attention.qkv.weight, attention.qkv.bias
        rows = slice(part * len(weight) // 3, (part + 1) * len(weight) // 3)
        projected = F.linear(tokens, weight[rows], None if bias is None else bias[rows])
        return projected.unflatten(2, (attention.num_heads, -1))

    def lower(self, blocks: int) -> nn.ParameterList:
        """The parameters of the embedding and of the first `blocks` blocks."""
        vit = self.vit
        modules = [vit.patch_embed, vit.norm_pre, *vit.blocks[:blocks]]
        inner = [parameter for module in modules for parameter in module.parameters()]
        return nn.ParameterList([*vit.parameters(recurse=False), *inner])

    def common_blocks(self, other: "ViTBody") -> int:
        """How many leading blocks give the same tokens here as in `other`."""
        mine, theirs = self.vit, other.vit
        limits = [body.token.block for body in (self, other) if body.token]
        limit = min(len(mine.blocks) - 1, len(theirs.blocks) - 1, *limits)
        if not _equal(self.lower(0), other.lower(0)):
            return 0
        differing = (i for i in range(limit) if not _equal(mine.blocks[i], theirs.blocks[i]))
        return next(differing, limit)


def _equal(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = list(first.parameters()), list(second.parameters())
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
