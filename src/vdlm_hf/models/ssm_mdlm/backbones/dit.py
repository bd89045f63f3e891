"""MDLM's diffusion transformer."""

from torch import Tensor, nn

from ..objective import noise_level
from .base import Backbone, Encoded, Layout, require_one_token_type
from .dit_layers import DiTLayer, ModulatedNorm, NeighbourConvolution, NoiseEmbedding, ZeroLinear, rotary_tables


class DiTBackbone(Backbone):
    def build(self) -> None:
        owner, config = self.owner, self.config
        owner.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.convolution_reach:
            owner.convolution = NeighbourConvolution(config.hidden_size, config.convolution_reach)
        owner.noise_embedding = NoiseEmbedding(config.conditioning_size)
        owner.layers = nn.ModuleList(DiTLayer(config) for _ in range(config.num_hidden_layers))
        owner.final_norm = ModulatedNorm(config.hidden_size)
        owner.lm_head = ZeroLinear(config.hidden_size, config.vocab_size)
        owner.final_modulation = ZeroLinear(config.conditioning_size, 2 * config.hidden_size)

    @property
    def embeddings(self) -> nn.Module:
        return self.owner.embed_tokens

    def encode(
        self,
        embeddings: Tensor,
        layout: Layout,
        time: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Encoded:
        owner, config = self.owner, self.config
        require_one_token_type(token_type_ids)
        if not config.time_conditioning:
            time = embeddings.new_zeros(1)
        elif time is None:
            raise ValueError("This model is time-conditioned. Pass time, one value in 0..1 for each row.")
        condition = owner.noise_embedding(noise_level(time.float()))
        rotary = rotary_tables(layout.positions, config.hidden_size // config.num_attention_heads)
        mask = None if layout.attention_mask is None else layout.attention_mask[:, None, None]
        mask = mask if layout.visible is None else layout.visible[:, None]

        hidden = owner.convolution(embeddings, layout) if config.convolution_reach else embeddings
        states, attentions = [], []
        for layer in owner.layers:
            states += [hidden] * output_hidden_states
            hidden, weights = layer(
                hidden, condition, rotary, mask, **self.attention_options(layout, output_attentions)
            )
            attentions += [weights] * output_attentions
        last = owner.final_norm(hidden, *owner.final_modulation(condition).chunk(2, -1))
        return Encoded(last, (*states, last) if states else None, tuple(attentions) or None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.owner.lm_head(hidden)

    def adapter_targets(self) -> list[str]:
        return ["qkv_proj", "o_proj", "up_proj", "down_proj"]
