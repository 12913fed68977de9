"""KDA inside other people's code."""

import pytest
import torch

import merganser.torch as mg
from cases.kda import FP32, RECORD, inputs
from cases.record import assert_close, moved
from merganser.compat import tokenspeed_cutedsl_kda as tokenspeed


def test_matches_transformers_inside_a_kimi_linear_layer(device, monkeypatch):
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    torch.manual_seed(0)
    config = kimi.KimiLinearConfig(hidden_size=256, linear_num_heads=4, linear_head_dim=128)
    layer = kimi.KimiLinearDeltaAttention(config, layer_idx=0)
    gate = layer.forget_gate
    # The model's own initial ranges: rates from 1 to 16, and steps from 0.001 to 0.1.
    gate.A_log.data.uniform_(1, 16).log_()
    gate.dt_bias.data.uniform_(-6.9, -2.3)
    layer.to(device, torch.bfloat16)
    hidden = 4 * torch.randn(2, 300, 256, device=device, dtype=torch.bfloat16)

    theirs = kimi.chunk_kimi_delta_attention
    calls = []

    def spy(*arguments, **options):
        calls.append(
            (arguments, options, theirs(*arguments, **options | {"output_final_state": True}))
        )
        return calls[-1][2]

    monkeypatch.setattr(kimi, "chunk_kimi_delta_attention", spy)
    with torch.no_grad():
        layer(hidden)
        [((q, k, v), options, expected)] = calls
        assert options["use_qk_l2norm_in_kernel"]
        assert_close(mg.kda(q, k, v, options["g"], options["beta"], l2norm=True), expected, 0.01)

        # The same from the layer's logits, with its gate fused.
        fused = mg.kda(
            q,
            k,
            v,
            gate.f_b_proj(gate.f_a_proj(hidden)).view(q.shape),
            layer.b_proj(hidden),
            gate="softplus",
            a_log=gate.A_log.flatten(),
            dt_bias=gate.dt_bias.view(4, 128),
            l2norm=True,
            beta_sigmoid=True,
        )
        assert_close(fused, expected, 0.01)


def tokenspeed_arguments(device):
    arguments = inputs(
        300,
        4,
        gate_dtype=FP32,
        state_layout="vk",
        boundaries=[0, 100, 300],
        index_dtype=torch.int64,
    )
    order = ("q", "k", "v", "g", "a_log", "dt_bias", "beta", "cu_seqlens", "initial_state")
    on_device = moved(arguments, device)
    return arguments, [on_device[name] for name in order]


def test_tokenspeed_forward(device):
    arguments, positional = tokenspeed_arguments(device)
    size = tokenspeed.cutedsl_kda_workspace_size(positional[7], 4, cu_seqlens_cpu=[0, 100, 300])
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    outputs = tokenspeed.cutedsl_kda_forward(
        *positional, workspace=workspace, cu_seqlens_cpu=[0, 100, 300]
    )
    expected = RECORD.reference(**arguments)
    assert_close(outputs, expected, 0.0065)
    assert [x.dtype for x in outputs] == [torch.bfloat16, torch.float32]
    assert torch.equal(positional[-1].cpu(), arguments["initial_state"])

    scaled, _ = tokenspeed.cutedsl_kda_forward(*positional, scale=2 * tokenspeed.DEFAULT_SCALE)
    assert torch.equal(scaled, 2 * outputs[0])


def test_tokenspeed_configuration():
    assert tokenspeed.is_cutedsl_kda_installed()
    tokenspeed.cutedsl_kda_check_config(-5)
    for bound in (-4.0, float("nan")):
        with pytest.raises(RuntimeError, match="gate_lower_bound"):
            tokenspeed.cutedsl_kda_check_config(bound)
    with pytest.raises(NotImplementedError, match="stream_b"):
        tokenspeed.cutedsl_kda_forward(*tokenspeed_arguments("cpu")[1], stream_b=1)
