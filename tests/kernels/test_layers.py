"""Each mixer against transformers' own layer, with random weights, through drafts and rollbacks."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from hybridstate import Extend, MixerWeights, RecurrentCacheManager, Verify
from hybridstate.testing import relative_error
from tests.harness.catalogue import CONFIGS

transformers = pytest.importorskip("transformers")
HIDDEN = 64


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def qwen35(mixer):
    config = transformers.Qwen3_5TextConfig(
        hidden_size=HIDDEN,
        linear_num_key_heads=mixer.key_heads,
        linear_num_value_heads=mixer.value_heads,
        linear_key_head_dim=mixer.key_dim,
        linear_value_head_dim=mixer.value_dim,
    )
    own = modeling("qwen3_5").Qwen3_5GatedDeltaNet(config, 0)
    return own, own, own.norm, lambda h: (own.in_proj_qkv(h), own.in_proj_a(h), own.in_proj_b(h))


def nemotron_h(mixer):
    config = transformers.NemotronHConfig(
        hidden_size=HIDDEN,
        mamba_num_heads=mixer.heads,
        mamba_head_dim=mixer.head_dim,
        ssm_state_size=mixer.state_size,
        n_groups=mixer.groups,
        chunk_size=16,
        use_mamba_kernels=False,
    )
    own = modeling("nemotron_h").NemotronHMamba2Mixer(config, 0)
    sizes = [own.intermediate_size, own.conv_dim, own.num_heads]
    return own, own, own.norm, lambda h: (*own.in_proj(h).split(sizes, 1)[1:], None)


def kimi_linear(mixer):
    sizes = {
        "hidden_size": HIDDEN,
        "linear_num_heads": mixer.heads,
        "linear_head_dim": mixer.key_dim,
    }
    own = modeling("kimi_linear").KimiLinearDeltaAttention(
        transformers.KimiLinearConfig(**sizes), 0
    )
    if mixer.gate_lower_bound is not None:
        bounded = SimpleNamespace(**sizes, linear_lower_bound=mixer.gate_lower_bound)
        own.forget_gate = modeling("glm5_next").Glm5NextTextForgetGate(bounded)
    gate = own.forget_gate

    def project(hidden):
        x = torch.cat([own.q_proj(hidden), own.k_proj(hidden), own.v_proj(hidden)], 1)
        return x, gate.f_b_proj(gate.f_a_proj(hidden)), own.b_proj(hidden)

    return own, gate, own.o_norm, project


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (qwen35, "gdn128-fp32"),
        (nemotron_h, "mamba128-fp32"),
        (kimi_linear, "kda128-fp32"),
        (kimi_linear, "kda-bounded"),
    ],
)
@torch.no_grad()
def test_a_mixer_gives_what_its_layer_hands_to_its_norm(build, name, device):
    torch.manual_seed(0)
    config = CONFIGS[name]
    layer, gate, norm, project = build(config.mixer)
    for parameter in layer.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    gate.A_log.uniform_(0.05, 0.5).log_()
    gate.dt_bias.normal_(-20 if name == "kda-bounded" else -1, 0.25)  # so that the state lasts
    hidden, seen = torch.randn(60, HIDDEN), []
    norm.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[0]))
    layer.eval()(hidden[None])

    own = layer.conv1d.weight[:, 0], gate.A_log.flatten(), gate.dt_bias, layer.conv1d.bias
    own += (getattr(layer, "D", None),)
    weights = MixerWeights(*(None if tensor is None else tensor.to(device) for tensor in own))
    cache, outputs, done = RecurrentCacheManager(config, device), [], 0
    cache.allocate("a")
    tree, chain = (Verify("a", 4, [-1, 0, 0, 2]), [0, 2, 3]), (Verify("a", 8), [0, 1, 2, 3, 4])
    for row, path in [
        (Extend("a", 35), range(35)),
        *[tree, chain, (Extend("a", 1), [0])] * 2,
        (Extend("a", 7), range(7)),
    ]:
        drafts = torch.randn(row.width, HIDDEN)
        drafts[list(path)], done = hidden[done : done + len(path)], done + len(path)
        tokens = [None if values is None else values.to(device) for values in project(drafts)]
        step = cache.begin_step([row])
        for number in config.layers:
            out = cache.forward(step, number, weights, *tokens)
        outputs.append(out[list(path)].flatten(1))
        cache.promote(step, leaves=[path[-1]] if isinstance(row, Verify) else [])
    # Both sides work in float32, and transformers' chunks subtract running sums of the decay.
    assert relative_error(torch.cat(outputs), seen[0].reshape(60, -1)) < 1e-5
