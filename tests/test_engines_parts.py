"""The plug-ins' norms, experts and attention, chosen and called by each engine's own source."""

import dataclasses
from importlib import import_module
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import merganser.torch as mg
from cases.moe import MOE as RECORD  # noqa: F401
from cases.record import assert_close
from engines import (
    experts,
    in_vllm,
    sglang_experts,
    tokenspeed_attention,
    vllm_attention,
    vllm_experts,
    vllm_norms,
    vllm_platform,
)
from engines.scenario import Sizes, integers, normal_on
from merganser.integrations import _plugins
from test_engines import InEngine, check, entry_point, need

SIZES = Sizes(heads=8, prompts=(1, 37))


@pytest.fixture
def messages(caplog):
    """Gives the plug-in's lines so far."""
    _plugins.say.cache_clear()
    return lambda: [x for x in caplog.messages if x.startswith("[merganser]")]


def operators_in(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


class TestVllmNorms(InEngine):
    module = vllm_norms

    @pytest.mark.parametrize("name", vllm_norms.SCENARIOS)
    def test_matches_float64(self, name, device):
        with mock.patch.object(mg, "rms_norm", wraps=mg.rms_norm) as ours:
            check(vllm_norms.SCENARIOS[name](SIZES, device))
        ours.assert_called_once()

    def test_a_provider_that_the_user_names_comes_first(self):
        chosen = vllm_norms.priorities(rms_norm=["vllm_c"])
        assert chosen.rms_norm == ["vllm_c", "merganser", "native"]
        assert chosen.fused_add_rms_norm == ["merganser", "native"]
        layer = vllm_norms.make_layer("GemmaRMSNorm", 8, torch.float32, "cpu")
        assert layer.name == "gemma_rms_norm"
        with vllm_norms.native(), mock.patch.object(mg, "rms_norm") as ours:
            layer(torch.ones(1, 8))
        ours.assert_not_called()

    @pytest.mark.parametrize(
        ("options", "is_ours"), [({"has_weight": False}, True), ({"var_hidden_size": 8}, False)]
    )
    def test_options_and_a_wider_residual_give_what_vllm_does(self, options, is_ours, messages):
        layer = vllm_norms.make_layer("RMSNorm", 64, torch.bfloat16, "cpu", **options)
        x, residual = normal_on("cpu")(2, 3, 64)
        got = layer(x.bfloat16(), residual)
        with vllm_norms.native():
            assert_close(got, layer(x.bfloat16(), residual), 0.01)
        assert [x.dtype for x in got] == [torch.bfloat16] * 2
        assert len(messages()) == (not is_ours)

    @pytest.mark.parametrize("residuals", [0, 1])
    def test_vllms_compiler_lowers_it(self, residuals, device):
        ops, normal = import_module("vllm.ir").ops, normal_on(device)
        operator = ops.fused_add_rms_norm if residuals else ops.rms_norm
        given = [normal(5, 64, dtype=torch.bfloat16) for _ in range(1 + residuals)] + [normal(64)]
        traced = make_fx(lambda *x: operator(*x, 1e-5), tracing_mode="symbolic")(*given)
        lowering = import_module("vllm.compilation.passes.ir.lowering_pass").VllmIRLoweringPass
        fake_mode = next(iter(traced.graph.nodes)).meta["val"].fake_mode
        with import_module("torch._inductor.virtualized").V.set_fake_mode(fake_mode), fake_mode:
            lowering(None)(traced.graph)
        traced.recompile()
        assert operators_in(traced.graph).count("merganser.rms_norm.default") == 1
        given[:-1] = [x[:3] for x in given[:-1]]
        torch.testing.assert_close(traced(*given), operator(*given, 1e-5), atol=0, rtol=0)

    def test_dynamo_traces_gemmas_whole(self):
        layer = vllm_norms.make_layer("GemmaRMSNorm", 64, torch.bfloat16, "cpu")
        given = normal_on("cpu")(2, 3, 64, dtype=torch.bfloat16).unbind()
        compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
        torch.testing.assert_close(compiled(*given), layer(*given), atol=0, rtol=0)


OAI = {"activation": "swiglu_oai"}


class TestVllmExperts(InEngine):
    module = vllm_experts

    @pytest.mark.parametrize("name", vllm_experts.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(vllm_experts.SCENARIOS[name](SIZES, device))

    @pytest.mark.parametrize(
        ("settings", "meaning"),
        [
            ({"swiglu_limit": 2.0}, {"gate_limit": 2.0}),
            ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
            ({"activation": "swigluoai"}, OAI | {"gate_layout": "interleaved"}),
            (
                {"activation": "swigluoai_uninterleave"}
                | {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 3.0},
                OAI | {"gate_limit": 3.0},
            ),
            (
                {
                    "activation": "situ",
                    "activation_situ_beta": 4,
                    "activation_situ_linear_beta": 25,
                },
                {"activation": "situ"},
            ),
        ],
    )
    def test_activations_and_biases(self, settings, meaning, device):
        layer = experts.Layer(SIZES, device, biases=True)
        kernel = vllm_experts.kernel_of(layer, vllm_experts.config_of(layer, **settings))
        assert_close([vllm_experts.run(layer, kernel)], [layer.reference(**meaning)], 0.01)

    def test_padding_and_other_ranks_experts_add_nothing(self, device):
        layer, count = experts.Layer(SIZES, device), SIZES.experts
        layer.ids[1] = -1
        ours = layer.ids >= count // 2
        expected = layer.reference(expert_ids=layer.ids.where(ours, -1))
        layer.matrices = [x[count // 2 :] for x in layer.matrices]
        kernel = vllm_experts.kernel_of(layer, vllm_experts.config_of(layer, num_experts=count))
        places = integers([*[-1] * (count // 2), *range(count // 2)], device)
        assert_close([vllm_experts.run(layer, kernel, places)], [expected], 0.01)

    def test_a_routing_weight_on_the_input(self, device):
        layer = experts.Layer(SIZES, device, top_k=1)
        expected = layer.reference(x=layer.x / 2)
        layer.weights = layer.weights / 2
        kernel = vllm_experts.kernel_of(layer, vllm_experts.config_of(layer))
        assert_close([vllm_experts.run(layer, kernel, weigh_input=True)], [expected], 0.01)

    @pytest.mark.parametrize(
        ("settings", "reason"),
        [
            ({"activation": "relu2_no_mul"}, "has no relu2_no_mul"),
            ({"activation": "situ", "activation_situ_beta": 3}, "has no situ"),
            ({"activation": "gelu", "swiglu_limit": 7}, "has no gelu"),
            ({"in_dtype": torch.float32}, "needs a 16-bit model"),
            ({"intermediate_size": 100}, "multiples of 8"),
        ],
    )
    def test_an_unsupported_layer_keeps_the_engines_choice(self, settings, reason, messages):
        config = vllm_experts.config_of(experts.Layer(SIZES, "cpu"), **settings)
        method = vllm_experts.moe("unquantized_fused_moe_method").UnquantizedFusedMoEMethod(config)
        assert method.experts_cls.__name__ == "TritonExperts"
        [message] = messages()
        assert "vllm keeps its own experts" in message
        assert reason in message

    def test_float8_is_declined_with_a_reason_for_vllms_message(self):
        config = vllm_experts.config_of(experts.Layer(SIZES, "cpu"))
        parallel = dataclasses.replace(config.moe_parallel_config, dp_size=2)
        keys = import_module(f"{vllm_experts.QUANT}.utils.quant_utils")
        blocks = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
        for changes, scheme, reason in (
            ({}, [keys.kFp8StaticTensorSym] * 2, "blocks of 128 x 128"),
            ({"is_lora_enabled": True}, blocks, "LoRA"),
            ({"moe_parallel_config": parallel}, blocks, "other ranks"),
        ):
            oracle = vllm_experts.moe("oracle.fp8").Fp8MoEKernelOracle
            with mock.patch.object(vllm_experts.moe("oracle.base"), "logger") as logger:
                changed = dataclasses.replace(config, **changes)
                assert oracle(changed, *scheme).select_oot_backend() is None
            assert reason in logger.warning_once.call_args.args[-1]

    def test_a_models_hook_gets_tritons_experts_and_their_workspaces(self, messages):
        layer = experts.Layer(SIZES, "cpu")
        kernel = vllm_experts.kernel_of(layer, vllm_experts.config_of(layer))
        kernel.fused_experts.post_gemm2_hook = print
        with mock.patch(f"{vllm_experts.MOE}.experts.triton_moe.TritonExperts.apply") as own:
            vllm_experts.run(layer, kernel)
        for name in ("workspace13", "workspace2"):
            assert own.call_args.kwargs[name].shape == (SIZES.rows, experts.TOP_K, SIZES.hidden)
        [message] = messages()
        assert "keeps its own Triton experts" in message


class TestVllmAttention(InEngine):
    module = vllm_attention

    @pytest.mark.parametrize("name", vllm_attention.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(vllm_attention.SCENARIOS[name](SIZES, device))

    @pytest.mark.gpu
    def test_a_graph_of_decoding_replays_a_batch_with_prompts(self):
        step = vllm_attention.Step("prefill", SIZES, "cuda", padding=2)
        expected, tables = step.expected(), step.batch.tables
        contents = {name: x.clone() for name, x in tables.items()}
        tables["kv_lens"].fill_(1)
        tables["cu_seqlens_q"].copy_(torch.arange(len(tables["cu_seqlens_q"])))
        step.metadata.max_query_len = 1
        graph, pool = torch.cuda.CUDAGraph(), step.pool.clone()
        step.run(step.ours)  # vLLM warms up too.
        step.pool.copy_(pool)
        with torch.cuda.graph(graph):
            out = step.run(step.ours)
        for name, x in tables.items():
            x.copy_(contents[name])
        graph.replay()
        assert_close([out, step.pool], expected, 0.01)

    @pytest.mark.parametrize(
        "layer",
        [
            {"size": 512},
            {"dtype": torch.float32},
            {"cache": "fp8_e5m2"},
            {"cache": "float16"},
            {"ranks": 2},
            {"attn_type": "encoder_only"},
            {"use_mla": True},
            {"use_mm_prefix": True},
            {"use_per_head_quant_scales": True},
        ],
        ids=str,
    )
    def test_an_unsupported_layer_keeps_the_engines_choice(self, layer, messages):
        cuda = import_module("vllm.platforms.cuda")
        own = vllm_attention.FlashAttentionBackend
        with mock.patch.object(cuda, "_get_attn_backend_class", return_value=own):
            assert vllm_attention.choose(**layer) is own
        [message] = messages()
        assert message.startswith("[merganser] vllm keeps its own attention: ")

    @pytest.mark.parametrize(
        ("layer", "batch"),
        [
            ({"alibi_slopes": [1.0] * SIZES.heads}, {}),
            ({"sliding_window": 32, "chunk_lookback": 1}, {}),
            ({}, {"causal": False}),
            ({}, {"causal": torch.ones(SIZES.rows, dtype=torch.bool)}),
            ({}, {"mm_prefix_range_tensor": torch.zeros(SIZES.rows, 1, 2)}),
            ({}, {"rswa_prefix_lens": torch.zeros(SIZES.rows)}),
        ],
    )
    def test_what_the_selector_is_not_told_runs_on_triton(self, layer, batch, messages):
        step = vllm_attention.Step("decode", SIZES, "cpu", **layer)
        vars(step.metadata).update(batch)
        triton = f"{vllm_attention.ATTENTION}.backends.triton_attn"
        with mock.patch(f"{triton}.unified_attention") as own:
            step.run(step.ours)
        own.assert_called_once()
        assert "keeps its own Triton attention" in messages()[-1]


@pytest.mark.parametrize("invariant", [False, True])
def test_vllm_loads_the_parts_together_and_again(invariant, monkeypatch, messages):
    need(in_vllm)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    modules = vllm_norms, vllm_experts, vllm_attention
    real = [name for x in modules for name in x.REAL]
    stand_ins = {name: contents for x in modules for name, contents in x.STAND_INS.items()}
    with vllm_platform.loaded("attention, norms,experts", real, stand_ins):
        entry_point("vllm.general_plugins").load()()
        chosen = [
            vllm_norms.priorities().rms_norm,
            list(import_module("vllm.platforms").current_platform.get_moe_backends()),
            vllm_attention.choose("TRITON_ATTN" if invariant else None).get_name(),
        ]
    if invariant:
        assert chosen == [["native"], [], "TRITON_ATTN"]
        assert [x.endswith("VLLM_BATCH_INVARIANT") for x in messages()] == [True] * 3
    else:
        assert chosen == [["merganser", "native"], ["merganser"], "MERGANSER"]


class TestSglangExperts(InEngine):
    module = sglang_experts

    @pytest.mark.parametrize("name", sglang_experts.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(sglang_experts.SCENARIOS[name](SIZES, device))

    @pytest.mark.parametrize("inplace", [False, True])
    @pytest.mark.parametrize(
        ("settings", "meaning"),
        [
            ({"swiglu_limit": 10}, {"gate_limit": 10}),
            ({"activation": "gelu"}, {"activation": "gelu"}),
            ({"activation": "situ", "gemm1_clamp_limit": 25}, {"activation": "situ"}),
            (
                {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 3.0},
                OAI | {"gate_limit": 3.0, "gate_layout": "interleaved"},
            ),
        ],
    )
    def test_activations_biases_padding_and_a_factor(self, settings, meaning, inplace, device):
        layer = experts.Layer(SIZES, device, biases=True)
        layer.ids[1, 3:] = -1
        expected = 2.5 * layer.reference(**meaning)
        out = sglang_experts.run(layer, inplace=inplace, routed_scaling_factor=2.5, **settings)
        assert (out is layer.x) == inplace
        assert_close([out], [expected], 0.01)

    @pytest.mark.parametrize(
        ("settings", "reason"),
        [
            ({"no_combine": True}, "no_combine"),
            ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input"),
            ({"is_gated": False}, "has no silu"),
            ({"gemm1_clamp_limit": 7.0}, "has no silu"),  # It clamps after the activation.
            ({"quant": {"w2_block_shape": [128, 64]}}, "blocks of 128 x 128"),
            ({"quant": {"block_shape": None}}, "blocks of 128 x 128"),
        ],
    )
    def test_an_unsupported_layer_keeps_the_engines_kernels(self, settings, reason, messages):
        fused = import_module(sglang_experts.FUSED)
        with mock.patch.object(fused, "_fused_moe_kernel_sequence") as own:
            out = sglang_experts.run(experts.Layer(SIZES, "cpu", float8=True), **settings)
        assert out is own.return_value
        [message] = messages()
        assert reason in message


def test_a_part_that_an_engines_plugin_lacks_is_named(messages):
    need(sglang_experts)
    with sglang_experts.loaded("norms"):
        assert not hasattr(import_module(sglang_experts.FUSED).fused_experts_impl, "__wrapped__")
    assert messages() == ["[merganser] sglang keeps its own norms: its plug-in has no such part"]


class TestTokenspeedAttention(InEngine):
    module = tokenspeed_attention

    @pytest.mark.parametrize("name", tokenspeed_attention.SCENARIOS)
    def test_matches_float64(self, name, device):
        with mock.patch.object(mg, "paged_attention", wraps=mg.paged_attention) as ours:
            check(tokenspeed_attention.SCENARIOS[name](SIZES, device))
        ours.assert_called_once()

    @pytest.mark.parametrize("option", [{"is_causal": False}, {"return_lse": True}])
    def test_the_registry_leaves_other_calls_to_the_engine(self, option):
        triton = f"{tokenspeed_attention.OPS}.mha.triton"
        with mock.patch(f"{triton}._triton_mha_extend_with_kvcache_impl") as own:
            tokenspeed_attention.scenario("prefill", SIZES, "cpu", **option).ours()
        own.assert_called_once()
