"""These fail first, and by name, when an upgrade of Transformers moves something that tpinfer leans on."""

import torch

from tests.support import oracle
from tests.support.engines import family_of
from tpinfer.model.coupling import internals


def test_an_empty_model_has_no_weights_and_stocks_buffers(moe):
    empty, stock = family_of(moe).blueprint.skeleton, oracle.load(moe)[0]
    assert all(parameter.is_meta for parameter in empty.parameters())
    torch.testing.assert_close(dict(empty.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


def test_modules_that_stock_keeps_in_float32_are_kept(standin):
    empty, stock = (
        family_of(standin("blip2"), dtype="float16").blueprint.skeleton,
        oracle.load(standin("blip2"), torch.float16)[0],
    )
    assert {n: p.dtype for n, p in empty.state_dict().items()} == {n: p.dtype for n, p in stock.state_dict().items()}
    assert empty.query_tokens.dtype == torch.float32


def test_the_table_of_renamed_and_merged_tensors_is_read(standin):
    key = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    found = internals.destinations(family_of(standin("mixtral")).blueprint.skeleton, [key])
    assert found[key] == internals.Destination("model.layers.1.mlp.experts.gate_up_proj", expert=3, part=1, parts=2)


def test_ties_and_ignored_tensors_are_read(standin):
    model = family_of(standin("qwen3_5")).blueprint.skeleton
    assert internals.tied_names(model) == {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    assert internals.without_ignored(model, {"mtp.fc.weight", "other"}) == {"other"}


def test_rebinding_changes_one_module_and_not_its_class(standin):
    model, calls = oracle.load(standin("llama"))[0], []
    attention = model.model.layers[0].self_attn
    assert {"apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"} <= internals.forward_globals(attention).keys()
    internals.rebind_forward(attention, {"apply_rotary_pos_emb": lambda q, k, *_: calls.append(1) or (q, k)})
    model(torch.tensor([[1, 2]]))
    assert calls == [1]
