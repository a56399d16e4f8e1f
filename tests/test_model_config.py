import copy
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridstate import Attention, CacheConfig, ConfigError, GatedDelta, KimiDelta, Mamba2
from hybridstate.model_config.families import FAMILIES
from hybridstate.model_config.fields import MAX_FILE_BYTES
from hybridstate.parallel import pipeline_stage

PUBLISHED = Path(__file__).parents[2] / "shared" / "configs"
TRUTH = json.loads((PUBLISHED / "truth.json").read_text()) if PUBLISHED.is_dir() else {}

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
BASE = dict(num_hidden_layers=4, hidden_size=128, num_attention_heads=4, num_key_value_heads=2)
GDN = dict(
    head_dim=48,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
    linear_conv_kernel_dim=3,
)
MAMBA = dict(
    mamba_n_heads=8, mamba_d_head="auto", mamba_expand=2, mamba_d_state=16, mamba_n_groups=2
) | {"mamba_d_conv": 3}
LATENT = dict(num_key_value_heads=4, qk_nope_head_dim=32, qk_rope_head_dim=16)
KDA = dict(
    num_heads=3, head_dim=32, short_conv_kernel_size=3, kda_layers=[1, 2, 4], full_attn_layers=[3]
)
GLM = KDA | {"kda_layers": [0, 1, 3], "full_attn_layers": [2]}
QWEN = GDN | {"full_attention_interval": 2}
DELTA, SSD = GatedDelta(2, 6, 16, 32, 3), Mamba2(8, 32, 16, 2, 3)
EVERY = [0, 1, 2, 3]
WINDOWED = {"sliding_window": 64}, None, [], Attention(EVERY, 2, 32, sliding_window=64)
SCALED = {"attention_multiplier": 0.25}, None, [], Attention(EVERY, 2, 32, scale=0.25)
PLAIN = {}, None, [], Attention(EVERY, 2, 32)
WIDE = {"head_dim": 48}, None, [], Attention(EVERY, 2, 48)
UNDESCRIBED = {}, None, [], None

# model_type: its fields beside BASE, then the mixer, its layers and the attention they mean.
MODELS = {
    "qwen3_5_text": (QWEN, DELTA, [0, 2], Attention([1, 3], 2, 48)),
    "qwen3_5_moe_text": (QWEN, DELTA, [0, 2], Attention([1, 3], 2, 48)),
    "qwen3_next": (QWEN, DELTA, [0, 2], Attention([1, 3], 2, 48)),
    "qwen4_text": (QWEN, DELTA, [0, 2], None),
    "qwen4_moe_text": (QWEN, DELTA, [0, 2], None),
    "qwen4_exp_text": (QWEN, DELTA, [0, 2], None),
    "olmo_hybrid": (
        GDN | {"layer_types": [LINEAR, LINEAR, FULL, LINEAR], "linear_allow_neg_eigval": True},
        GatedDelta(2, 6, 16, 32, 3, double_beta=True),
        [0, 1, 3],
        Attention([2], 2, 48),
    ),
    "lara_mini": (GDN | {"layer_types": [LINEAR, SLIDING, LINEAR, FULL]}, DELTA, [0, 2], None),
    "nemotron_h": (
        dict(hybrid_override_pattern="M*-M", mamba_num_heads=8, mamba_head_dim=32, head_dim=48)
        | dict(ssm_state_size=16, n_groups=2, conv_kernel=3),
        SSD,
        [0, 3],
        Attention([1], 2, 48),
    ),
    "granitemoehybrid": (
        MAMBA | dict(layer_types=["mamba", "attention"] * 2, attention_multiplier=0.25),
        SSD,
        [0, 2],
        Attention([1, 3], 2, 32, scale=0.25),
    ),
    "falcon_h1": (
        MAMBA | {"mamba_d_ssm": 640},
        Mamba2(8, 80, 16, 2, 3),
        EVERY,
        Attention(EVERY, 2, 32),
    ),
    "bamba": (
        MAMBA | {"attn_layer_indices": [1], "time_step_limit": [0.01, 2.0]},
        Mamba2(8, 32, 16, 2, 3, (0.01, 2.0)),
        [0, 2, 3],
        Attention([1], 2, 32),
    ),
    "zamba2": (
        dict(layers_block_type=["mamba", "hybrid"] * 2, n_mamba_heads=8, mamba_expand=2)
        | dict(mamba_d_state=16, mamba_ngroups=2, mamba_d_conv=3, time_step_min=0.002),
        Mamba2(8, 32, 16, 2, 3, (0.002, math.inf)),
        EVERY,
        Attention([1, 3], 2, 64, scale=32**-0.5),
    ),
    "mamba2": (
        dict(num_heads=8, head_dim=32, state_size=16, n_groups=2, conv_kernel=3),
        SSD,
        EVERY,
        None,
    ),
    "kimi_linear": (
        LATENT | {"linear_attn_config": KDA},
        KimiDelta(3, 32, 32, 3),
        [0, 1, 3],
        Attention([2], 4, 48, latent=True),
    ),
    "glm5_next_text": (
        {"num_key_value_heads": 4, "linear_attn_config": GLM | {"gate_lower_bound": -4.0}},
        KimiDelta(3, 32, 32, 3, -4.0),
        [0, 1, 3],
        None,
    ),
    "bailing_hybrid": (
        LATENT
        | dict(head_dim=64, short_conv_kernel_size=3, layer_group_size=2)
        | dict(kda_safe_gate=True, kda_lower_bound=-3.0),
        KimiDelta(4, 64, 64, 3, -3.0),
        [0, 2],
        Attention([1, 3], 4, 48, latent=True),
    ),
    **dict.fromkeys(["llama", "olmo2", "qwen2", "qwen2_moe", "qwen3_moe"], PLAIN),
    **dict.fromkeys(["mistral", "mixtral", "phi3"], WINDOWED),
    **dict.fromkeys(["granite", "granitemoe"], SCALED),
    **dict.fromkeys(["qwen3", "gemma"], WIDE),
    **dict.fromkeys(["gemma2", "gemma3_text", "gpt_oss", "olmo3"], UNDESCRIBED),
}


def model(model_type, **changes):
    return copy.deepcopy({"model_type": model_type} | BASE | MODELS[model_type][0] | changes)


def expected(model_type):
    _, mixer, layers, attention = MODELS[model_type]
    return CacheConfig(mixer, layers, attention=attention)


def test_every_family_has_a_case():
    assert {name.removesuffix("_text") for name in MODELS} == set(FAMILIES)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_family_as_published(model_type):
    source = model(model_type)
    assert CacheConfig.from_model(source) == expected(model_type)
    assert source == model(model_type)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_family_as_transformers_holds_and_saves_it(model_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    config = transformers.AutoConfig.for_model(**model(model_type))
    config.save_pretrained(tmp_path)
    for source in (config, tmp_path, str(tmp_path / "config.json")):
        assert CacheConfig.from_model(source) == expected(model_type)


def in_every_form(fields, folder):
    """A published config as a dict, a file, transformers' object and the file that it saves."""
    (folder / "config.json").write_text(json.dumps(fields))
    yield from (fields, folder)
    transformers = pytest.importorskip("transformers")
    if fields["model_type"] in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.save_pretrained(folder / "saved")
        yield from (config, folder / "saved")


@pytest.mark.parametrize(
    "marks",
    [
        {"architectures": ["BailingMoeV2_5ForCausalLM"]},
        {"auto_map": {"AutoConfig": "configuration_bailing_moe_v2_5.BailingMoeV2_5Config"}},
    ],
)
def test_ling_2_is_not_read_as_kda(marks, tmp_path):
    fields = {"model_type": "bailing_hybrid", "head_dim": 64, "layer_group_size": 2}
    for source in in_every_form(fields | BASE | LATENT | marks, tmp_path):
        with pytest.raises(ConfigError, match="lightning attention"):
            CacheConfig.from_model(source)


def test_lings_layers_after_the_last_whole_group_are_attention(tmp_path):
    makers = {"AutoConfig": "configuration_bailing_moe_v3.BailingMoeV3Config"}
    fields = model("bailing_hybrid", num_hidden_layers=8, layer_group_size=3, auto_map=makers)
    for source in in_every_form(fields, tmp_path):
        config = CacheConfig.from_model(source)
        assert (config.layers, config.attention.layers) == ((0, 1, 3, 4), (2, 5, 6, 7))


def test_a_vision_wrapper_from_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=model("qwen3_5_text"))
    config.save_pretrained(tmp_path)
    for source in (config, tmp_path):
        assert CacheConfig.from_model(source) == expected("qwen3_5_text")


@pytest.mark.parametrize("name", TRUTH)
def test_published_files(name, tmp_path):
    truth, forms = TRUTH[name], in_every_form(json.loads((PUBLISHED / name).read_text()), tmp_path)
    if truth["mixer"] == "unsupported":
        for source in forms:
            with pytest.raises(ConfigError, match="'lfm2' is not supported"):
                CacheConfig.from_model(source)
        return
    config = CacheConfig.from_model(PUBLISHED / name)
    assert {CacheConfig.from_model(source) for source in forms} == {config}
    assert list(config.layers) == truth["layers"]
    assert (config.dtype, config.state_dtype) == (torch.bfloat16, torch.float32)
    assert config.attention == Attention(
        truth["attention_layers"],
        truth["kv_heads"],
        truth["attention_head_dim"],
        scale=truth.get("attention_scale"),
        latent="latent_attention" in truth,
    )
    if truth["mixer"] is None:
        assert config.mixer is None
        return
    kind = {"GatedDelta": GatedDelta, "Mamba2": Mamba2, "KimiDelta": KimiDelta}[truth["mixer"]]
    sizes = {key: truth[key] for key in kind.__dataclass_fields__ if key in truth}
    if "dt_limit" in sizes:
        sizes["dt_limit"] = [math.inf if bound is None else bound for bound in sizes["dt_limit"]]
    assert config.mixer == kind(**sizes)
    assert config.mixer.conv_dim == truth["conv_dim"]


@pytest.mark.parametrize("wrapper", ["text_config", "llm_config", "language_config"])
def test_nested_configs_take_the_innermost_declaration(wrapper):
    inner = model("nemotron_h", mamba_ssm_cache_dtype="float16")
    outer = {"model_type": "any_wrapper", "dtype": "float32", "mamba_ssm_dtype": "bfloat16"}
    config = CacheConfig.from_model(outer | {wrapper: inner})
    assert (config.mixer, config.dtype, config.state_dtype) == (SSD, torch.float32, torch.float16)
    untyped = {"model_type": inner.pop("model_type"), wrapper: inner}
    assert CacheConfig.from_model(untyped).mixer == SSD


def test_options_choose_dtypes_and_limits():
    source = model("qwen3_next", torch_dtype="float64", mamba_ssm_dtype="bfloat16")
    config = CacheConfig.from_model(source, dtype=torch.float16, max_width=4, layers=[2])
    assert (config.dtype, config.state_dtype) == (torch.float16, torch.bfloat16)
    assert (config.max_width, config.layers) == (4, (2,))
    with pytest.raises(ConfigError, match=r"'width' is not an option.*max_width"):
        CacheConfig.from_model(source, width=4)


@pytest.mark.parametrize("model_type", ["olmo_hybrid", "bamba", "zamba2", "kimi_linear", "llama"])
def test_options_may_choose_a_part_of_the_model(model_type):
    whole = expected(model_type)
    for part in (whole, whole.shard(2, 3), pipeline_stage(whole, [2, 3])):
        options = {"mixer": part.mixer, "layers": part.layers, "attention": part.attention}
        assert CacheConfig.from_model(model(model_type), **options) == part


def test_options_may_add_what_the_config_does_not_describe():
    for model_type, attention in [
        ("qwen3_next", Attention([1, 3, 4], 2, 48, scale=1 / math.sqrt(48))),
        ("lara_mini", Attention([3], 2, 48)),
    ]:
        assert CacheConfig.from_model(model(model_type), attention=attention).attention == attention


@pytest.mark.parametrize(
    ("model_type", "option", "value"),
    [
        ("qwen3_next", "mixer", replace(DELTA, double_beta=True)),
        ("qwen3_next", "mixer", replace(DELTA, key_dim=32)),
        ("qwen3_next", "mixer", replace(DELTA, key_heads=6)),
        ("qwen3_next", "mixer", replace(DELTA, key_heads=1)),
        ("qwen3_next", "mixer", Mamba2(6, 32, 16, 2, 3)),
        ("qwen3_next", "layers", [0, 1]),
        ("qwen3_next", "attention", Attention([0, 1], 2, 48)),
        ("qwen3_next", "attention", Attention([1, 3], 4, 48)),
        ("qwen3_next", "attention", Attention([1, 3], 2, 48, sliding_window=2)),
        ("granitemoehybrid", "attention", Attention([1, 3], 2, 32)),
        ("nemotron_h", "attention", Attention([2], 2, 48)),
        ("bamba", "mixer", SSD),
        ("glm5_next_text", "mixer", KimiDelta(3, 32, 32, 3)),
        ("llama", "mixer", DELTA),
    ],
)
def test_an_option_that_contradicts_the_model_is_refused(model_type, option, value):
    with pytest.raises(ConfigError, match=f"{option}= contradicts the model"):
        CacheConfig.from_model(model(model_type), **{option: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    source = dict(reversed(model("qwen3_next", note="é", num_hidden_layers=4.0).items()))
    text = json.dumps(source, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert CacheConfig.from_model(tmp_path) == expected("qwen3_next")


@pytest.mark.parametrize(
    "high", ["Infinity", '{"__float__": "Infinity"}', '"inf"', "null", "1e999", "1.79e308"]
)
def test_each_spelling_of_no_dt_limit(tmp_path, high):
    text = json.dumps(model("mamba2", time_step_limit=[0.5, "?"])).replace('"?"', high)
    (tmp_path / "config.json").write_text(text)
    assert CacheConfig.from_model(tmp_path).mixer.dt_limit == (0.5, math.inf)


def test_options_of_the_families():
    def read(model_type, **changes):
        return CacheConfig.from_model(model(model_type, **changes))

    assert not read("olmo_hybrid", linear_allow_neg_eigval=False).mixer.double_beta
    assert read("bailing_hybrid", kda_safe_gate=False).mixer.gate_lower_bound is None
    yarn = {"rope_type": "yarn", "factor": math.e, "mscale_all_dim": 1.0}
    scale = read("bailing_hybrid", rope_parameters=yarn).attention.scale
    assert scale == pytest.approx(1.21 * 48**-0.5)
    for declared, safe, bound in [(-2.0, True, -2.0), (None, True, -5.0), (None, False, None)]:
        nested = GLM | {"safe_gate": safe}
        glm = read("glm5_next_text", linear_attn_config=nested, linear_lower_bound=declared)
        assert glm.mixer.gate_lower_bound == bound
    flat = read("glm5_next_text", linear_attn_config=GLM, gate_lower_bound=-1.0)
    assert flat.mixer.gate_lower_bound == -1
    assert read("glm5_next_text", layer_types=[FULL, *[LINEAR] * 3]).layers == (1, 2, 3)
    assert read("bamba", attn_layer_indices=None).attention is None
    assert read("granitemoehybrid", layer_types=["attention"] * 4).mixer is None
    assert read("llama", num_key_value_heads=None).attention.kv_heads == 4
    assert read("mistral", sliding_window=None) == expected("llama")
    assert read("mistral", layer_types=[SLIDING, FULL] * 2).attention is None
    assert read("qwen3", sliding_window=64, use_sliding_window=False) == expected("qwen3")
    window = dict(sliding_window=64, use_sliding_window=True)
    assert read("qwen3_moe", **window).attention.sliding_window == 64
    assert read("qwen3", **window, layer_types=[SLIDING] * 4).attention.sliding_window == 64
    assert read("qwen3", **window, layer_types=[SLIDING, FULL] * 2).attention is None


@pytest.mark.parametrize("model_type", MODELS)
def test_a_missing_field_is_named_and_never_guessed(model_type):
    # Published files leave these out, and their absence has a meaning.
    optional = {"time_step_limit", "mamba_d_ssm"}
    optional |= {"head_dim"} if model_type == "olmo_hybrid" else set()
    optional |= {"num_key_value_heads"} if model_type in ("llama", "olmo2") else set()
    for name in model(model_type).keys() - optional:
        source = model(model_type)
        del source[name]
        try:
            assert CacheConfig.from_model(source) == expected(model_type), name
        except ConfigError as error:
            assert name in str(error) and "is missing" in str(error)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_next", {"linear_key_head_dim": "16"}, "linear_key_head_dim must be a whole"),
        ("qwen3_next", {"linear_key_head_dim": 10**5000}, "linear_key_head_dim must be a whole"),
        ("qwen3_next", {"linear_key_head_dim": 512}, "key_dim .* 16 to 256, not 512"),
        ("qwen3_next", {"num_hidden_layers": 10**9}, "num_hidden_layers .* to 4,096"),
        ("qwen3_next", {"layer_types": [LINEAR]}, r"as long as num_hidden_layers \(4\)"),
        ("qwen3_next", {"layer_types": [LINEAR, "conv"] * 2}, "layer 1 .* kind 'conv'"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act must be silu"),
        ("qwen3_next", {"mamba_ssm_dtype": "float8"}, "mamba_ssm_dtype .* pass state_dtype"),
        ("qwen3_next", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("qwen4_exp_text", {"ple_layer_ids": [1]}, "ple_layer_ids must be empty"),
        ("nemotron_h", {"hybrid_override_pattern": "M*XM"}, "layer 2 .* kind 'X'"),
        ("bamba", {"attn_layer_indices": [4]}, "attn_layer_indices .* from 0 to 3"),
        ("bamba", {"time_step_limit": [2, 1]}, "time_step_limit must be"),
        ("kimi_linear", {"linear_attn_config": KDA | {"kda_layers": [0, 1, 3]}}, "from 1 to 4"),
        ("glm5_next_text", {"linear_attn_config": KDA}, "kda_layers .* from 0 to 3"),
        ("kimi_linear", {"linear_attn_config": KDA | {"kda_layers": [1, 2]}}, "layer 4 must be"),
    ],
)
def test_a_wrong_field_is_named(model_type, changes, message):
    with pytest.raises(ConfigError, match=message):
        CacheConfig.from_model(model(model_type, **changes))


@pytest.mark.parametrize("model_type", ["jamba", "mamba", "lfm2", "qwen3_next_v2"])
def test_an_unknown_family_is_refused_however_familiar_its_fields(model_type):
    with pytest.raises(ConfigError, match=f"'{model_type}' is not supported"):
        CacheConfig.from_model(model("qwen3_next") | {"model_type": model_type})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"model_type": "bamba",\n', "not valid JSON .*line 2"),
        (b"\x80\x02binary", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"a": 1, "a": 2}', "'a' has two different values"),
        (b"[1]", "must be a JSON object, not a list"),
        (b"{}", "model_type is missing"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_config_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"config\.json.*{message}"):
        CacheConfig.from_model(tmp_path)


def test_a_source_that_is_no_config_is_named(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    circular = {}
    circular["text_config"] = circular
    for source, message in [
        (tmp_path / "model.safetensors", "larger than 16 MiB"),
        (tmp_path, r"config\.json does not exist"),
        ("Qwen/Qwen3.5-27B", "nothing is downloaded"),
        ("x" * 5000, "cannot read"),
        ("a\0b", "cannot read"),
        (None, "a dict or a transformers config"),
        (circular, "nested more than"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CacheConfig.from_model(source)


NAMES = sorted(
    {name for model_type in MODELS for name in model(model_type)}
    | {"text_config", "dtype", "mamba_ssm_dtype", "rope_parameters", "use_sliding_window"}
    | {"hidden_act", "per_layer_config", "ple_layer_ids", "gate_lower_bound", "__float__", *KDA}
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 3, -1, 4096, 2**30, 10**400, "auto", "inf", LINEAR, FULL])
    | st.sampled_from(list(MODELS))
    | st.floats()
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=4,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(MODELS)), st.data())
def test_any_damage_gives_a_usable_config_or_our_own_error(model_type, data):
    source = model(model_type)
    for _ in range(data.draw(st.integers(1, 2))):
        sections = [source, *(value for value in source.values() if isinstance(value, dict))]
        section = data.draw(st.sampled_from(sections))
        name = data.draw(st.sampled_from(list(section) or NAMES) | st.sampled_from(NAMES))
        section[name] = data.draw(VALUES)
    try:
        assert CacheConfig.from_model(source).memory().total_bytes > 0
    except ConfigError as error:
        assert str(error).startswith("the model's config: ") and "\n" not in str(error)
