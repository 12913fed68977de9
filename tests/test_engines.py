"""The serving engines' plug-ins, loaded and called by each engine's own source. See `engines`."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import distribution
from unittest import mock

import pytest

from cases import decode
from cases.record import assert_close
from engines import in_sglang, in_tokenspeed, in_vllm
from engines.loading import why_absent
from engines.scenario import Sizes
from merganser import compat
from merganser.integrations import _plugins

RECORD = decode.RECORDS[0]
GROUPS = {
    "vllm.general_plugins": "vllm",
    "sglang.srt.plugins": "sglang",
    "tokenspeed_kernel.plugins": "tokenspeed-kernel",
}


def entry_point(group):
    [found] = distribution("merganser").entry_points.select(group=group)
    return found


def need(engine):
    if reason := why_absent(engine.DISTRIBUTION):
        pytest.skip(reason)


def check(scenario):
    expected = scenario.expected()
    assert_close(scenario.results(scenario.ours), expected, scenario.tolerance)


@pytest.mark.installed
def test_an_unselected_plugin_is_silent_and_imports_no_framework(monkeypatch):
    monkeypatch.delenv(_plugins.SETTING, raising=False)
    hide = (
        "import sys; sys.modules.update(torch=None, vllm=None, sglang=None, tokenspeed_kernel=None)"
    )
    calls = [f"import {x.module}; {x.module}.{x.attr}()" for x in map(entry_point, GROUPS)]
    command = [sys.executable, "-c", "; ".join([hide, *calls])]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("delta", "the plug-in is tested with {}, and this is 99.0"),
        (
            "delta,all",
            "MERGANSER_PLUGINS: expected any of delta, norms, experts, attention, got 'all'",
        ),
    ],
)
@pytest.mark.parametrize(("group", "engine"), GROUPS.items())
def test_one_message_says_why_an_engine_is_left_alone(
    group, engine, setting, reason, monkeypatch, caplog
):
    monkeypatch.setenv(_plugins.SETTING, setting)
    monkeypatch.setattr(_plugins, "version", lambda _: "99.0+cu130")
    _plugins.say.cache_clear()
    with mock.patch.dict(sys.modules, {engine.replace("-", "_"): None}):
        for _ in range(2):
            entry_point(group).load()()
    reason = reason.format(*_plugins.TESTED[engine])
    assert caplog.messages == [f"[merganser] {engine} keeps its own kernels: {reason}"]


class InEngine:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def engine(cls):
        need(cls.module)
        with cls.module.loaded():
            yield


class TestVllm(InEngine):
    module = in_vllm

    @pytest.mark.parametrize("name", in_vllm.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(in_vllm.SCENARIOS[name](Sizes(), device))

    def test_a_pool_with_the_channels_first(self, device):
        with mock.patch(f"{in_vllm.MAMBA}.mamba_utils.get_conv_state_layout", return_value="DS"):
            scenario = in_vllm.scenario("kimi_k3", "mixed", Sizes(), device)
            assert scenario.pools[0].shape[2] == 3 + in_vllm.DRAFTS
            check(scenario)

    def test_an_unsupported_layer_keeps_the_engines_kernels(self, monkeypatch, caplog):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        layer = in_vllm.make_layer("kimi_linear", Sizes(), in_vllm.engine_config(Sizes(), "cpu"))
        assert "keeps its own kernels: the plug-in does not offer VLLM_BATCH" in caplog.text
        module, name = in_vllm.LAYERS["kimi_linear"]
        with mock.patch(f"{module}.{name}._forward") as own:
            layer._forward(*range(5))
        own.assert_called_once_with(*range(5))

    def test_it_may_be_loaded_again(self):
        registry = import_module("vllm.model_executor.custom_op").op_registry_oot
        before = dict(registry)
        entry_point("vllm.general_plugins").load()()
        assert registry == before
        assert sorted(registry) == sorted(name for _, name in in_vllm.LAYERS.values())


class TestSglang(InEngine):
    module = in_sglang

    @pytest.mark.parametrize("name", in_sglang.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(in_sglang.SCENARIOS[name](Sizes(), device))

    def test_padding_beside_a_checkpoint_leaves_slot_0_to_its_request(self, device):
        scenario = in_sglang.extending("gdn", None, True, Sizes(), device, padding=1)
        assert_close(scenario.results(scenario.ours)[:2], scenario.expected()[:2], 0.01)

    def test_verification_stays_and_checkpoints_are_snapshots(self):
        ours, theirs = in_sglang.dispatchers("gdn")
        assert type(ours.verify_kernel) is type(theirs.verify_kernel)
        uses_snapshot = import_module(f"{in_sglang.LINEAR}.gdn_backend").use_track_state_snapshot
        assert uses_snapshot(ours.extend_kernel)
        assert not uses_snapshot(theirs.extend_kernel)


class TestTokenspeed(InEngine):
    module = in_tokenspeed

    @pytest.mark.parametrize("name", in_tokenspeed.SCENARIOS)
    def test_matches_float64(self, name, device):
        check(in_tokenspeed.SCENARIOS[name](Sizes(), device))

    def test_a_padded_prefill(self, device):
        check(in_tokenspeed.kda_prefill(Sizes(), device, "cutedsl_kda", padding=9))


def test_tokenspeed_runs_on_the_adapter_where_it_imports_the_original(device):
    need(in_tokenspeed)
    compat.install("tokenspeed_cutedsl_kda")
    try:
        with in_tokenspeed.loaded((10, 0), plugins=False):
            bridge = import_module("tokenspeed_kernel.thirdparty.cutedsl_kda")
            assert not bridge.cutedsl_kda_supports_prepared_plan()
            check(in_tokenspeed.kda_prefill(Sizes(), device, "cutedsl_kda", padding=9))
    finally:
        compat.uninstall("tokenspeed_cutedsl_kda")
