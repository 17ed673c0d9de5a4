import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.integrations.tensor_parallel import ALL_PARALLEL_STYLES

import hyper_parallel as hp
from hyper_parallel.hf.declared import ROLES
from hyper_parallel.hf.experts import RoutedExperts
from tests.conformance.causal_lms import batch, compare
from tests.conformance.tiny_models import HEAD, tiny_config

GRID = hp.Layout((2, 2), ("ep", "tp"))
SMOOTH_OPT = {"word_embed_proj_dim": 48, "activation_function": "gelu"}  # rounding may cross the kink of its ReLU


def tiny(kind, **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(kind, **settings), experts_implementation="eager").eval()


def one_layer(kind="llama", **settings):
    return tiny(kind, num_hidden_layers=1, **settings)


def step(model):
    """The loss and its gradients, and the modules in whose forward pass ranks communicated."""
    tokens = batch()["input_ids"]
    with hp.trace() as trace:
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss, **gradients}, [each.module for each in trace.collectives]


def checked(plain, mesh, **axes):
    """The sharded copy, and the modules that communicate."""
    model = hp.shard_module(copy.deepcopy(plain), mesh, hp.hf.plan(plain, **axes))
    found, talkers = step(model)
    compare(found, step(plain)[0], 1e-4)
    return model, talkers


def rows(parameter):
    return [len(shard) for shard in parameter.shards]


def test_every_style_of_the_installed_transformers_has_a_role():
    assert set(ALL_PARALLEL_STYLES) <= set(ROLES)


@pytest.mark.parametrize(
    ("heads", "key_heads", "ranks", "queries", "keys"),
    [
        (5, 5, 2, [3, 2], [3, 2]),
        (9, 3, 2, [6, 3], [2, 1]),
        (6, 2, 4, [2, 1, 2, 1], [1, 1, 1, 1]),
        (8, 2, 3, [3, 3, 2], [2, 2, 2]),
        (3, 1, 4, [1, 1, 1, 0], [1, 1, 1, 1]),
    ],
)
def test_ranks_get_whole_heads_and_attention_moves_nothing(heads, key_heads, ranks, queries, keys):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 4 * heads}
    model, talkers = checked(one_layer(**sizes, attention_bias=True), hp.Layout((ranks,), ("tp",)), tp="tp")
    attention = model.model.layers[0].self_attn
    assert rows(attention.q_proj.weight) == [HEAD * count for count in queries]
    assert rows(attention.v_proj.bias) == [HEAD * count for count in keys]
    assert not any("self_attn" in name or "mlp" in name for name in talkers)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("bloom", {}), ("opt", SMOOTH_OPT), ("phi3", {"num_key_value_heads": 6})],
)
def test_derived_plans_and_fused_projections_sum_once_after_attention_and_once_after_the_mlp(kind, settings):
    plain = tiny(kind, **settings)
    model, talkers = checked(plain, hp.Layout((4,), ("tp",)), tp="tp")
    assert len(talkers) == 2 * plain.config.num_hidden_layers + 2  # and for the embedding and the loss
    matrices = {name: x for name, x in model.named_parameters() if x.ndim == 2}
    assert all(x.layout.sharded_axes for name, x in matrices.items() if "wpe" not in name and "position" not in name)


def test_modules_that_a_plan_leaves_out_are_derived():
    plain = one_layer("youtu")  # which declares only its MLP
    model, talkers = checked(plain, GRID, tp="tp")
    attention = model.model.layers[0].self_attn
    assert rows(attention.kv_b_proj.weight) == [48] * 4 and not attention.q_a_proj.weight.layout.sharded_axes
    assert len(talkers) == 4


def test_unequal_fused_projections_are_gathered():
    _, talkers = checked(one_layer("phi3"), GRID, tp="tp")
    assert [name for name in talkers if "self_attn" in name or "mlp" in name] == ["model.layers.0.self_attn.qkv_proj"]


def test_a_plan_has_one_entry_for_all_blocks_and_leaves_the_model_alone():
    with torch.device("meta"):
        model = tiny("mixtral")
    plan = pickle.loads(pickle.dumps(hp.hf.plan(model, tp="tp", ep="ep")))
    assert plan["model.layers.*.mlp.experts"] == RoutedExperts("ep", "tp")
    assert plan["lm_head"] == plan["model.embed_tokens"] == hp.VocabParallel("tp")
    assert hp.hf.plan(model, tp="x", ep="x")["model.layers.*.mlp.experts"] == RoutedExperts("x", None)
    assert hp.hf.plan(model) == {"model.layers.*.mlp.experts": RoutedExperts()}
    assert model.config._experts_implementation == "eager"


def test_experts_with_biases_and_interleaved_halves_stay_where_they_are():
    model, talkers = checked(tiny("gpt_oss"), GRID, tp="tp", ep="ep")
    shards = model.model.layers[0].mlp.experts.gate_up_proj.shards
    assert [tuple(shard.shape) for shard in shards] == [(3, 48, 22), (3, 48, 20), (2, 48, 22), (2, 48, 20)]
    assert not any("experts" in name for name in talkers)


def test_entries_for_bare_parameters_combine():
    model = tiny("llama4_text")
    stacked = {f"layers.*.feed_forward.experts.{name}": "grouped_gemm" for name in ("gate_up_proj", "down_proj")}
    model.config.base_model_ep_plan = stacked
    plan = hp.hf.plan(model, tp="tp", ep="ep")
    assert plan["model.layers.*.feed_forward.experts.gate_up_proj"] == ("ep", None, hp.Blocked("tp", groups=2))
    assert plan["model.layers.*.feed_forward.experts.down_proj"] == ("ep", "tp", None)


def test_a_users_own_styles_count():
    plain = one_layer("phi3", tie_word_embeddings=True)
    own = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.embed_tokens": "embedding_colwise"}
    plain.tp_plan.update(own)
    del plain.tp_plan["lm_head"]
    model, _ = checked(plain, GRID, tp="tp")
    assert rows(model.model.layers[0].mlp.gate_up_proj.weight) == [22, 20, 22, 20]
    assert model.lm_head.weight.shards[0].shape == (67, 24)


class Bare(PreTrainedModel):
    def __init__(self):
        super().__init__(PreTrainedConfig())
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()


def test_what_cannot_be_planned_is_named():
    model = one_layer()
    with pytest.raises(TypeError, match='name of a mesh axis, as in tp="tp", but got tp=2'):
        hp.hf.plan(model, tp=2)
    with pytest.raises(TypeError, match="needs a model of transformers, but got a Linear"):
        hp.hf.plan(torch.nn.Linear(2, 2))
    with pytest.raises(hp.LayoutError, match="no fused experts for ep='ep'"):
        hp.hf.plan(model, ep="ep")
    with pytest.raises(hp.LayoutError, match="Bare declares no base_model_tp_plan"):
        hp.hf.plan(Bare(), tp="tp")
    with pytest.raises(hp.LayoutError, match="needs fused experts of transformers, but 'lm_head' is a Linear"):
        hp.shard_module(model, GRID, {"lm_head": RoutedExperts("ep")})
    model.tp_plan["lm_head"] = "diagonal"
    with pytest.raises(hp.LayoutError, match="gives 'lm_head' the style 'diagonal'"):
        hp.hf.plan(model, tp="tp")
