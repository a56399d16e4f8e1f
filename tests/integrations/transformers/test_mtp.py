import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybridstate import ConfigError
from hybridstate.integrations.transformers import CachedModel, generate, load_mtp
from hybridstate.spec import DraftModelDrafter, MTPDrafter, grow_tree
from tests.harness.tiny_models import MAX_WIDTH, PROMPTS, tiny_head, tiny_model, transformers


def whole_sequence_logits(model, head, tokens, level):
    """The head's logits after `tokens`, whose last `level` are drafts, with no cache at all."""
    tokens = torch.tensor([tokens], device=model.device)
    known = tokens.shape[1] - level - 1
    target = model.model(input_ids=tokens[:, :known], use_cache=False).last_hidden_state
    if head.num_layers == 1:
        for _ in range(level + 1):
            output = head.predict(0, tokens[:, 1 : target.shape[1] + 1], target)
            target = torch.cat([target, output[:, -1:]], 1)
    else:
        for layer in range(level + 1):
            target = head.predict(layer, tokens[:, layer + 1 :][:, :known], target)
    return head.logits(target[0, -1])


def check_drafts(kind, network, logits_after, top_k, model):
    """Generates, and compares every draft with one grown from `logits_after(tokens, level)`."""
    checked = []

    class Checked(kind):
        def draft(self, requests):
            def expand(level, tokens, parents):
                def text(row, node):
                    if node == 0:
                        return requests[row].tokens()
                    return [*text(row, int(parents[row, node])), int(tokens[row, node])]

                newest = range(tokens.shape[1])[-top_k:]
                rows = [
                    [logits_after(text(r, n), level) for n in newest] for r in range(len(tokens))
                ]
                return torch.stack([torch.stack(row) for row in rows])

            draft = super().draft(requests)
            shape = {"depth": self.depth, "top_k": top_k, "width": self.width}
            tokens, parents = grow_tree(draft.tokens[:, 0], expand, **shape)
            assert draft.tokens.tolist() == tokens.tolist()
            assert top_k == 1 or draft.parents.tolist() == parents.tolist()
            checked.append(draft)
            return draft

    prompts = [PROMPTS[2][:5], PROMPTS[3][:18]]
    options = {"max_width": MAX_WIDTH, "max_step_tokens": 16, "page_size": 4}
    generate(model, prompts, 8, Checked(network, depth=3, top_k=top_k), **options)
    assert len(checked) > 1


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("num_layers", [1, 3])
def test_mtp_drafts_are_those_of_whole_sequences(num_layers, top_k, device):
    model, head = tiny_model("qwen3_5", device), tiny_head("qwen3_5", device, num_layers)
    with torch.no_grad():  # so that hidden states and attention decide the guesses
        head.fc.weight[:, :64] -= 5 * torch.eye(64, device=device)
    check_drafts(
        MTPDrafter, head, lambda *at: whole_sequence_logits(model, head, *at), top_k, model
    )


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_hybrid_draft_model_is_rolled_back(top_k, device):
    small = tiny_model("nemotron_h", device)

    def logits_after(tokens, level):
        return small(torch.tensor([tokens], device=device), use_cache=False).logits[0, -1]

    model = tiny_model("qwen3_5", device)
    check_drafts(DraftModelDrafter, CachedModel(small), logits_after, top_k, model)


def save_checkpoint(folder, family, head, one_by_one=False):
    weights = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    for name in [name for name in weights if one_by_one and name.endswith("experts.gate_up_proj")]:
        base = name.removesuffix("gate_up_proj")
        parts = [*weights.pop(name).chunk(2, 1), weights.pop(base + "down_proj")]
        for part, stack in zip(("gate", "up", "down"), parts, strict=True):
            weights |= {f"{base}{n}.{part}_proj.weight": w.clone() for n, w in enumerate(stack)}
    model = copy.deepcopy(tiny_model(family))
    model.save_pretrained(folder)
    save_file(model.state_dict() | weights, folder / "model.safetensors", {"format": "pt"})
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    "family, num_layers, one_by_one",
    [("qwen3_5_vision", 2, False), ("qwen3_5_moe", 1, False), ("qwen3_next", 1, True)],
)
def test_mtp_weights_load_from_the_checkpoint(family, num_layers, one_by_one, tmp_path):
    head = tiny_head(family, "cpu", num_layers)
    loaded = load_mtp(save_checkpoint(tmp_path, family, head, one_by_one))
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_the_head_is_the_one_that_transformers_runs(tmp_path):
    layers = transformers.modeling_layers
    if not hasattr(getattr(layers, "MtpModel", None), "forward_layer"):
        pytest.skip("needs a transformers that runs Qwen3.5's MTP layers")
    model = save_checkpoint(tmp_path, "qwen3_next", tiny_head("qwen3_next", "cpu"), True)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    tokens, hidden = torch.tensor([PROMPTS[2]]), torch.randn(1, 63, 64)
    theirs = layers.MtpModel.from_pretrained(model)
    wanted = theirs.forward_layer(0, hidden, torch.arange(63)[None], None, input_ids=tokens)
    torch.testing.assert_close(load_mtp(model).predict(0, tokens, hidden), wanted)


def test_missing_damaged_and_foreign_weights_are_named(tmp_path):
    model = tiny_model("qwen3_5")
    with pytest.raises(ConfigError, match="pass source"):
        load_mtp(model)
    with pytest.raises(ConfigError, match=r"no mtp\.\* weights"):
        load_mtp(model, tmp_path)
    save_checkpoint(tmp_path, "qwen3_next", tiny_head("qwen3_next", "cpu"))
    with pytest.raises(ConfigError, match="do not fit"):
        load_mtp(model, tmp_path)
    with pytest.raises(ConfigError, match="not for nemotron_h"):
        load_mtp(tiny_model("nemotron_h"), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"broken")
    with pytest.raises(ConfigError, match="cannot read"):
        load_mtp(model, tmp_path / "model.safetensors")


def assert_loads(head, model, *source, **options):
    found = load_mtp(model, *source, **options).state_dict()
    torch.testing.assert_close(found, head.state_dict(), rtol=0, atol=0)


def test_the_files_read_are_those_that_transformers_reads(tmp_path):
    head, folder = tiny_head("qwen3_5", "cpu"), tmp_path / "inner"
    model = save_checkpoint(folder, "qwen3_5", head)
    weights = load_file(folder / "model.safetensors")
    save_file({name: w * 2 for name, w in weights.items()}, folder / "old.safetensors")
    assert_loads(head, model)
    assert_loads(head, model, tmp_path, subfolder="inner")

    (folder / "model.safetensors").rename(folder / "model.fp32.safetensors")
    assert_loads(head, model, variant="fp32")
    with pytest.raises(ConfigError, match="two files"):
        load_mtp(model)
    index = {"weight_map": dict.fromkeys(weights, "model.fp32.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads(head, model)


def test_the_revision_read_is_the_one_that_the_model_came_from(tmp_path):
    repository, heads = tmp_path / "models--someone--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for layers, branch in enumerate(["main", "older"], 1):
        heads[branch], commit = tiny_head("qwen3_5", "cpu", layers), str(layers) * 40
        folder = repository / "snapshots" / commit
        save_checkpoint(folder, "qwen3_5", heads[branch])
        weights = load_file(folder / "model.safetensors")
        weights["model.norm.weight"] = weights["model.norm.weight"] + layers
        save_file(weights, tmp_path / "changed", {"format": "pt"})
        (tmp_path / "changed").replace(folder / "model.safetensors")
        (repository / "refs" / branch).write_text(commit)
    offline = {"cache_dir": tmp_path, "local_files_only": True}
    for branch, head in heads.items():
        model = transformers.Qwen3_5ForCausalLM.from_pretrained(
            "someone/tiny", revision=branch, **offline
        )
        assert_loads(head, model, **offline)
    assert_loads(heads["main"], model, revision="main", **offline)


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("block", [(24, 24), (128, 128), (1, 1024)])
def test_fp8_weights_are_multiplied_by_their_scales(block, one_by_one, tmp_path):
    head, path = tiny_head("qwen3_next", "cpu"), tmp_path / "fp8.safetensors"
    model = save_checkpoint(tmp_path, "qwen3_next", head, one_by_one)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": list(block)}
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.startswith("mtp.") and "_proj" in name]:
        sizes = zip(weights[name].shape[-2:], block, strict=True)
        rows, columns = (torch.arange(size) // side for size, side in sizes)
        grid = (*weights[name].shape[:-2], rows[-1] + 1, columns[-1] + 1)
        weights[f"{name}_scale_inv"] = scales = 2.0 ** torch.randint(-8, -4, grid)
        weights[name] = (weights[name] / scales[..., rows, :][..., columns]).to(torch.float8_e4m3fn)
    save_file(weights, path)
    found = load_mtp(model, path).state_dict()
    torch.testing.assert_close(found, head.state_dict(), rtol=2**-4, atol=2**-15)
    save_file({name: w for name, w in weights.items() if "scale" not in name}, path)
    with pytest.raises(ConfigError, match="no floating-point scales"):
        load_mtp(model, path)


@pytest.mark.parametrize(
    "shape", [{"depth": 0}, {"depth": 9, "top_k": 4}, {"depth": 2, "width": 4}]
)
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(ConfigError, match=list(shape)[-1]):
        MTPDrafter(tiny_head("qwen3_5", "cpu"), **shape)
