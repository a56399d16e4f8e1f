"""Every name and signature that the plugin relies on is in the source of the pinned SGLang.

SGLang does not import without a GPU, so both its source and the plugin's are read as syntax.
"""

import ast
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest

from hybridstate.integrations import sglang as plugin

PLUGIN = {path.stem: path.read_text() for path in Path(plugin.__file__).parent.glob("*.py")}
ATTENTION = "sglang.srt.layers.attention"
HYBRID = f"{ATTENTION}.hybrid_linear_attn_backend"
QWEN_LAYER = "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet"
#: Our classes, and the classes of SGLang whose methods they override.
OVERRIDES = {
    "DeltaRuleOnRing": [
        f"{ATTENTION}.linear.gdn_backend.GDNAttnBackend",
        f"{ATTENTION}.linear.kda_backend.KDAAttnBackend",
    ],
    "KimiDeltaBackend": [f"{ATTENTION}.linear.kda_backend.KDAAttnBackend"],
    "Mamba2Backend": [f"{HYBRID}.Mamba2AttnBackend"],
    "HybridBackend": [f"{HYBRID}.HybridLinearAttnBackend"],
    "CopylessGatedDeltaNet": [QWEN_LAYER],
}
#: What the plugin reads or sets on SGLang's objects.
MEMBERS = {
    "sglang.srt.model_executor.forward_batch_info.ForwardBatch": """forward_mode req_pool_indices
        seq_lens spec_info extend_prefix_lens extend_seq_lens_cpu mamba_track_mask
        mamba_track_aligned_lens""",
    "sglang.srt.model_executor.forward_mode.ForwardMode": "is_decode is_extend is_target_verify",
    f"{ATTENTION}.mamba.mamba2_metadata.ForwardMetadata": """mamba_cache_indices query_start_loc
        mamba_track_indices retrieve_next_token retrieve_next_sibling""",
    f"{ATTENTION}.mamba.mamba.MambaMixer2": """A D dt_bias conv1d in_proj out_proj norm head_dim
        activation""",
    QWEN_LAYER: "_forward_input_proj attn norm out_proj",
    f"{HYBRID}.MambaAttnBackendBase": "forward_metadata",
    f"{HYBRID}.HybridLinearAttnBackend": "linear_attn_backend full_attn_backend full_attn_layers",
    "sglang.srt.layers.radix_linear_attention.RadixLinearAttention": """layer_id conv_weights bias
        A_log dt_bias num_v_heads v_dim lower_bound""",
    "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator": """allocate_intermediate_ssm
        resolve_max_num_reqs mambaish_config model_config model_dtype""",
    "sglang.srt.mem_cache.memory_pool.HybridReqToTokenPool": "mamba_pool get_mamba_indices",
    "sglang.srt.mem_cache.memory_pool.MambaPool": "mamba_cache",
    "sglang.srt.mem_cache.memory_pool.MambaPool.State": "conv temporal",
    "sglang.srt.configs.mamba_utils.Mamba2StateShape": "conv temporal conv_kernel",
    "sglang.srt.configs.mamba_utils.KimiLinearStateShape": "conv temporal conv_kernel",
    "sglang.srt.model_executor.model_runner.ModelRunner": "is_draft_worker req_to_token_pool",
    "sglang.srt.plugins.hook_registry.HookType": "AROUND",
}


class Source:
    def __init__(self, root):
        self.root, self.module = root, cache(self._parse)

    def _parse(self, name):
        for file in (f"{name.replace('.', '/')}{end}" for end in (".py", "/__init__.py")):
            if (self.root / file).is_file():
                return ast.parse((self.root / file).read_text(encoding="utf-8"))
        return None

    def find(self, path):
        """The module, class or function with this dotted name."""
        if module := self.module(path):
            return module
        owner, _, name = path.rpartition(".")
        found = [node for node in self.find(owner).body if getattr(node, "name", "") == name]
        assert found, f"SGLang has no {path}"
        return found[-1]

    def text(self, folder):
        files = (self.root / folder).iterdir()
        return "".join(file.read_text(encoding="utf-8") for file in files if file.is_file())


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    spec = importlib.util.find_spec("sglang")
    if spec and importlib.metadata.version("sglang") == plugin.RELEASE:
        return Source(Path(spec.origin).parents[1])
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--python-version=3.12", "--platform=manylinux_2_34_x86_64", "--retries=1"]
    done = subprocess.run([*pip, "-d", folder, f"sglang=={plugin.RELEASE}"], capture_output=True)
    if done.returncode and not os.environ.get("CI"):
        pytest.skip("SGLang's wheel could not be downloaded")
    assert not done.returncode, done.stderr.decode()
    return Source(zipfile.Path(next(folder.glob("*.whl"))))


def nodes(kind, *modules):
    trees = [ast.parse(PLUGIN[name]) for name in modules or PLUGIN]
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def defined_in(owner):
    """The names that a module or a class defines, with those that it sets on `self`."""
    names = set()
    for node in ast.walk(owner):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(ast.unparse(node).removeprefix("self."))
    return names


def signature(function):
    """Its positional names, how many of them have defaults, and its keyword-only names."""
    found = function.args
    return [a.arg for a in found.args], len(found.defaults), {a.arg for a in found.kwonlyargs}


def test_imports(sglang):
    imports = [node for node in nodes(ast.ImportFrom) if node.module.startswith("sglang")]
    assert imports
    for node in imports:
        assert not {alias.name for alias in node.names} - defined_in(sglang.find(node.module))


def test_hooks_take_the_arguments_of_what_they_wrap(sglang):
    hooks = [node for node in nodes(ast.FunctionDef, "hooks") if node.decorator_list]
    assert len(hooks) == PLUGIN["hooks"].count("@around")
    for hook in hooks:
        target = sglang.find(hook.decorator_list[0].args[0].value)
        (ours, _, our_keywords), (theirs, _, their_keywords) = map(signature, (hook, target))
        assert ours[1:] == (theirs[: len(ours) - 1] if hook.args.vararg else theirs), hook.name
        assert our_keywords <= their_keywords, hook.name
        assert hook.args.kwarg or our_keywords == their_keywords, hook.name


def test_methods_have_the_signatures_of_those_they_override(sglang):
    classes = {node.name: node for node in nodes(ast.ClassDef, "backends", "qwen3_5")}
    assert classes.keys() - OVERRIDES.keys() == {"OnRing", "GatedDeltaBackend"}
    for name, bases in OVERRIDES.items():
        methods = [node for node in classes[name].body if isinstance(node, ast.FunctionDef)]
        for base in bases:
            for method in (method for method in methods if method.name != "__init__"):
                assert signature(method) == signature(sglang.find(f"{base}.{method.name}"))


def test_members(sglang):
    used = set(re.findall(r"\w+", "".join(PLUGIN.values())))
    for owner, names in MEMBERS.items():
        assert not set(names.split()) - defined_in(sglang.find(owner)), owner
        assert not set(names.split()) - used, "the plugin no longer uses these"


def test_flags_variables_and_models(sglang):
    text = PLUGIN["support"] + PLUGIN["manager"]
    fields = set(re.findall(r"^    (\w+):", sglang.text("sglang/srt/arg_groups/fields"), re.M))
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([a-z][\w-]+)", text)}
    read = set(re.findall(r"\.(enable_\w+|\w+_size|max_prefill_tokens)\b", text))
    assert flags and not (flags | read) - fields
    variables = set(re.findall(r"\bSGLANG_\w+", text))
    assert variables and not variables - defined_in(sglang.find("sglang.srt.environ"))
    models = set(re.findall(r'"(\w+For(?:CausalLM|ConditionalGeneration))"', text))
    assert models and not models - set(re.findall(r"class (\w+)", sglang.text("sglang/srt/models")))
