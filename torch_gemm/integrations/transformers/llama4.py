"""Llama-4 sends every token through every expert, as zeros where it was not chosen. This sends only the chosen."""

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class RoutedLlama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k, dim=1).indices
        # The scores weigh the experts' inputs, and not their results.
        pairs = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)
        routed = self.experts(pairs, ids.view(-1, 1), torch.ones_like(pairs[:, :1]))
        return self.shared_expert(x) + routed.view(x.size(0), self.top_k, self.hidden_dim).sum(1), logits
