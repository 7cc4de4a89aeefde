"""A module is fused only if its own code allows it. Parity tests hold the answers; these hold the refusals."""

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2DecoderLayer
from transformers.models.granite.modeling_granite import GraniteDecoderLayer
from transformers.models.hunyuan_v1_dense.modeling_hunyuan_v1_dense import HunYuanDenseV1Attention
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tpinfer.kernels.weights import Weight, stacked
from tpinfer.model.coupling import internals, trials
from tpinfer.model.patching import fused_step

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def test_a_layer_that_norms_a_blocks_output_keeps_its_own_sums():
    blocks = ("self_attn", "mlp")
    assert fused_step._only_adds(GraniteDecoderLayer(tf.GraniteConfig(**SIZES), 0), blocks)
    assert not fused_step._only_adds(Gemma2DecoderLayer(tf.Gemma2Config(**SIZES), 0), blocks)


def test_a_forward_that_changes_a_tensor_in_place_is_told_from_one_that_does_not():
    class Scaling(nn.Module):
        def forward(self, x):
            x *= 2
            return x

    assert internals.changes_in_place(Scaling())
    assert not internals.changes_in_place(nn.Linear(1, 1))


def test_heads_that_are_normed_after_their_rotation_are_not_put_off():
    assert trials.attends_right_after_rotation(Qwen3Attention(tf.Qwen3Config(**SIZES), 0), ["q_norm", "k_norm"])
    assert not trials.attends_right_after_rotation(HunYuanDenseV1Attention(tf.HunYuanDenseV1Config(**SIZES), 0), [])


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_only_an_mlp_gated_by_silu_is_fused(activation):
    assert trials.is_gated_by_silu(LlamaMLP(tf.LlamaConfig(**SIZES, hidden_act=activation))) == (activation == "silu")


@pytest.mark.parametrize("sums_to_one", [True, False])
def test_a_routers_form_is_found_unless_it_widens_its_logits(sums_to_one):
    class Widening(Qwen3MoeTopKRouter):
        def forward(self, x):
            return Qwen3MoeTopKRouter.forward(trials.with_parts(self, weight=self.weight.float()), x.float())

    config = tf.Qwen3MoeConfig(**SIZES, norm_topk_prob=sums_to_one)
    assert trials.routing_sums_to_one(Qwen3MoeTopKRouter(config)) is sums_to_one
    assert trials.routing_sums_to_one(Widening(config)) is None


def test_weights_are_stacked_only_where_they_follow_each_other():
    whole = torch.randn(6, 4)
    first, second, third = map(Weight, whole.split(2))
    assert stacked([second, third]).data.data_ptr() == second.data.data_ptr()
    assert torch.equal(stacked([first, second, third]).data, whole)
    assert stacked([first, third]) is None
