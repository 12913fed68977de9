"""The registered attention honours or refuses all that a model can pass or set."""

import ast
import re
from inspect import signature
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils import TransformersKwargs

from cases.record import assert_close, relative_error
from language_models import Operators, by_name, gradients, padded, patched, random_model, tokens
from merganser.integrations.transformers import _attention, _packing, patch

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def model_sources():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "attention_interface(" in (text := path.read_text()):
            yield path.parent.name, text


def attention_calls(text):
    """Only the calls are parsed, which is thirty times quicker than the files."""
    for found in re.finditer(r"(?<![\w.])attention_interface\(", text):
        end, depth = found.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        yield ast.parse(text[found.start() : end], mode="eval").body


def test_every_keyword_that_transformers_passes_is_known():
    passed = dict.fromkeys(
        TransformersKwargs.__annotations__ | FlashAttentionKwargs.__annotations__
    )
    attributes, calls = {}, 0
    for family, text in model_sources():
        for call in attention_calls(text):
            calls += 1
            assert len(call.args) <= 5, family
            for keyword in call.keywords:
                if keyword.arg:
                    passed[keyword.arg] = family
                elif (name := ast.unparse(keyword.value)) != "kwargs":
                    literal = ast.parse(re.search(rf"{name} = ({{.*}})", text)[1], mode="eval")
                    passed |= {key.value: family for key in literal.body.keys}
        for eager in re.findall(
            r"^def \w*eager_attention_forward\(.*?(?=^[\w@#])", text, re.M | re.S
        ):
            function = ast.parse(eager).body[0]
            passed |= {x.arg: family for x in function.args.args[5:]}
            attributes |= dict.fromkeys(re.findall(r"\bmodule\.(\w+)", eager), family)
            assert "module.sinks" not in eager or "s_aux=" in text, family
    known = {*signature(_attention.attention).parameters, *_packing.KEYWORDS}
    known |= _attention.HARMLESS | _attention.REFUSED.keys()
    assert calls > 400
    assert {name: family for name, family in passed.items() if name not in known} == {}
    assert attributes.keys() == {"training", "num_key_value_groups", "head_dim", "sinks"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "gemma2",
            {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4, "sliding_window": 4},
        ),
        ("gpt_oss", {"num_local_experts": 4, "sliding_window": 4}),
        ("mistral", {"sliding_window": 4}),
        ("doge", {}),  # Its layers make a mask of their own from the model's.
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 16}),
    ],
)
def test_by_name_a_model_trains_and_generates_as_with_eager(family, changes):
    model = random_model(family, head_dim=8, **changes)
    model.set_attn_implementation("eager")
    ours, batch = by_name(model), padded((0, 5), (0, 0))
    with Operators() as seen:
        got, expected = (each(**batch).logits[:, 5:] for each in (ours, model))
    assert "merganser::attention" in seen.names
    assert_close([got], [expected], 5e-5)
    assert_close(
        gradients(ours, got.square().sum()), gradients(model, expected.square().sum()), 5e-4
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for inputs in (batch, {"input_ids": tokens(1, 2)}):
        assert_close(*(each.generate(**inputs, **options).logits for each in (ours, model)), 5e-5)


def encoders():
    text = {"vocab_size": 97, "pad_token_id": 0}
    ids = padded((0, 0), (0, 3))
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    yield "t5", text | t5, ids | {"decoder_input_ids": tokens(2, 5)}
    local = {"num_hidden_layers": 2, "local_attention": 4, "global_attn_every_n_layers": 2}
    yield "modernbert", SMALL | text | local, {"input_ids": tokens(2, 12)}
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    yield (
        "siglip_vision_model",
        SMALL | {"image_size": 8, "patch_size": 2},
        {"pixel_values": pixels},
    )
    # Its layers do not say whether they are causal.
    yield "splinter", SMALL | text, {"input_ids": tokens(2, 12)}
    # Its decoder's layers say that they are not causal.
    sizes = {"d_model": 32, "init_std": 0.2, "block_size": 4, "num_global_tokens": 2}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    yield "pegasus_x", text | sizes, ids | {"decoder_input_ids": tokens(2, 5)}
    yield "bert", SMALL | text, ids


@pytest.mark.parametrize(
    ("family", "settings", "inputs"), [pytest.param(*x, id=x[0]) for x in encoders()]
)
def test_by_name_encoders_and_cross_attention_are_as_with_eager(family, settings, inputs):
    def output(name):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **settings)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
        return model(**inputs).last_hidden_state

    with Operators() as seen:
        assert_close([output("merganser")], [output("eager")], 2e-5)
    assert "merganser::attention" in seen.names


def test_by_name_the_vision_tower_of_qwen3_5_looks_both_ways_within_each_image():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "patch_size": 2}
    config = transformers.Qwen3_5VisionConfig(depth=1, num_heads=2, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    tower = transformers.Qwen3_5VisionModel(config).eval()
    images = torch.randn(12, 24), torch.tensor([[1, 2, 2], [1, 4, 2]])
    with Operators() as seen:
        assert_close(*([x(*images).last_hidden_state] for x in (by_name(tower), tower)), 2e-5)
    assert "merganser::attention" in seen.names


@pytest.mark.parametrize("told_by", ["keyword", "config", "attribute"])
@pytest.mark.parametrize("right", [(0, 0), (0, 3)])
def test_a_model_can_look_both_ways(told_by, right):
    model, batch = random_model("llama"), padded((0, 0), right)
    ours = patched(model)
    if told_by == "config":
        ours.config.is_causal = False
    for layer in ours.model.layers if told_by == "attribute" else ():
        layer.self_attn.is_causal = False
    got = ours(**batch, **({"is_causal": False} if told_by == "keyword" else {})).logits
    whole = batch["attention_mask"][:, None, None].bool().expand(2, 1, 12, 12)
    assert_close([got], [model(batch["input_ids"], whole).logits], 2e-5)


def test_weights_and_dropout_are_given_when_asked_for():
    model, batch = random_model("deepseek_v3"), padded((0, 0), (0, 3))
    model.set_attn_implementation("eager")
    ours = patched(model)
    assert_close(
        *(each(**batch, output_attentions=True).attentions for each in (ours, model)), 2e-5
    )
    before = ours.train()(**batch).logits
    ours.model.layers[0].self_attn.attention_dropout = 0.5
    assert relative_error(ours(**batch).logits, before) > 0.1
    model.config.output_attentions = True
    assert patch(model).left["model.layers.0.self_attn"] == "its weights are asked for"


def bare_call(dtype, mask=None, keys=6, **options):
    """Float64 runs in PyTorch, and float32 in the kernels."""
    generator, layer = torch.Generator().manual_seed(0), torch.nn.Module()
    q, k, v = (torch.randn(1, 2, n, 8, generator=generator).to(dtype) for n in (6, keys, keys))
    out = _attention.attention(layer, q, k, v, mask, scaling=1.0, **options)[0]
    return out.transpose(1, 2).float(), (q @ k.mT).float(), v.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_options_of_rare_models_are_honoured(dtype):
    query, key = torch.arange(6)[:, None], torch.arange(6)
    hidden, bias = torch.finfo(torch.float32).min, torch.randn(1, 2, 6, 6)

    def check(out, scores, v, seen):
        assert_close([out], [scores.where(seen, hidden).softmax(-1) @ v], 1e-5)

    check(*bare_call(dtype, sliding_window=3), (key <= query) & (key > query - 3))
    check(*bare_call(dtype, sliding_window=2, is_causal=False), (key - query).abs() < 2)
    indices = torch.stack([key, key // 2, key + 1, key * 0 - 1], -1)[None]
    check(*bare_call(dtype, indices=indices), (key == query) | (key == query // 2))
    out, scores, v = bare_call(dtype, torch.where(key <= query, 0, hidden)[None], softcap=0.5)
    check(out, 0.5 * (2 * scores).tanh(), v, key <= query)
    out, scores, v = bare_call(dtype, position_bias=bias.to(dtype))
    check(out, scores + bias, v, key <= query)
    out, scores, v = bare_call(dtype, sinks=bias[..., :1], is_causal=False)
    assert_close([out], [torch.cat([scores, bias[..., :1]], -1).softmax(-1)[..., :6] @ v], 1e-5)
    packing = {"cu_seq_lens_q": torch.tensor([0, 2, 6]), "cu_seq_lens_k": torch.tensor([0, 4, 9])}
    key, own = torch.arange(9), torch.tensor([2, 3, 5, 6, 7, 8])[:, None]
    seen = (key <= own) & ((key < 4) == (query < 2))
    check(*bare_call(dtype, keys=9, **packing), seen)
    even = torch.arange(0, 9, 2).expand(1, 6, -1)
    check(*bare_call(dtype, keys=9, indices=even, **packing), seen & (key % 2 == 0))


def test_a_keyword_that_may_change_the_result_is_refused(caplog):
    for name in ("block_indices", "cache", "head_mask", "alibi_slopes"):
        with pytest.raises(NotImplementedError, match=rf"\[attention\] {name}: "):
            bare_call(torch.float32, **{name: torch.ones(2)})
    model, ids = random_model("llama"), tokens(1, 4)
    assert_close([patched(model)(ids, sample_weights=ids).logits], [model(ids).logits], 2e-5)
    assert "attention ignores `sample_weights`, as the model's own does" in caplog.text


@pytest.mark.parametrize("name", ["ring", "sdpa"])
def test_a_users_own_attention_stays(name, monkeypatch):
    calls = []

    def own(*given, **named):
        calls.append(named.keys())
        return sdpa_attention_forward(*given, **named)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, own)
    model = random_model("llama")
    model.set_attn_implementation(name)
    model(tokens(1, 4))
    assert patch(model).left["model.layers.0.self_attn"] == f"the model has chosen {name!r}"
    model(tokens(1, 4))
    assert calls == calls[:1] * 4
