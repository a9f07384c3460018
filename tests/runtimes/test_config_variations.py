"""However a config is changed, the logits are transformers', or the config is refused."""

import json
import random

import numpy as np
import pytest
import transformers
from architectures import (
    GEMMA3_ROPE,
    IDS,
    LLAMA3_ROPE,
    LONGROPE,
    MODELS,
    NATIVE_MODELS,
    YARN,
    assert_close,
    edit_config,
    expected_logits,
    load,
    our_logits,
    reference,
    save_random,
)

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.model.architecture import read_architecture
from tokenseam.model.families import FAMILIES
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.loading import load_runtime

ALL = MODELS | NATIVE_MODELS
ROPES = [
    *(YARN, LLAMA3_ROPE, LONGROPE, GEMMA3_ROPE, {"full_attention": YARN}, {"rope_type": "default"}, {}),
    *({"type": "linear", "factor": 2.0}, {"type": "yarn", "factor": 4.0}, YARN | {"truncate": False}),
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]
ROPE_VALUES = {
    "rope_type": ["default", "linear", "dynamic", "yarn", "llama3", "proportional"],
    "type": ["default", "linear", "yarn"],
    **{name: [0.5, 3.0] for name in ("factor", "attention_factor", "mscale", "mscale_all_dim", "beta_slow")},
    "rope_theta": [300.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [16, 64],
    "beta_fast": [0.0, 2.0],
    "truncate": [False],
    "llama_4_scaling_beta": [0.3],
    "low_freq_factor": [2.0, 6.0],
}
# Settings that old or foreign configs have, and that no family's class lists.
UNLISTED = {
    **{name: ROPE_VALUES[name] for name in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")},
    "rope_scaling": ROPES,
    "rope_parameters": ROPES,
    "rope_local_base_freq": [70.0],
    "sliding_window_pattern": [1, 3],
    "is_causal": [False],
    "full_attention_interval": [2],
    "tie_embedding": [False],
    "num_experts": [4],
    "per_layer_config": [{"0": {"rms_norm_eps": 0.5}}],
    "text_config": [{"rms_norm_eps": 0.5}],
}


@pytest.fixture(scope="module")
def known_values():
    """Each setting of any family, and the values that it has somewhere."""
    values = {name: list(each) for name, each in UNLISTED.items()}
    for kind, options in ALL.values():
        for name, value in (transformers.AutoConfig.for_model(kind).to_dict() | FAMILIES[kind].defaults).items():
            values.setdefault(name, []).append(options.get(name, value))
    del values["model_type"]
    return json.loads(json.dumps(values))


def other_value(draw, value):
    match value:
        case bool():
            return not value
        case int():
            return draw.choice([0, 1, value - 1, value + 1, value // 2, value * 2])
        case float():
            # Epsilons must grow a great deal before they show.
            return draw.choice([0.0, value / 2, value * 3, 0.3])
        case list():
            return draw.choice([value[::-1], value[:1] * len(value), []])
        case str():
            return draw.choice(["silu", "gelu", "relu2", "gelu_new", "rope", "nope"])
    return value


def vary(draw, config, known_values):
    """Change, remove or add one setting, in place."""
    inner = [config[name] for name in ("rope_parameters", "rope_scaling") if isinstance(config.get(name), dict)]
    inner += [each for rope in inner for each in rope.values() if isinstance(each, dict)]
    if inner and draw.random() < 0.25:
        config, known_values = draw.choice(inner), ROPE_VALUES
    own = [name for name in config if name in known_values]
    name = draw.choice(
        draw.choice([own, own, list(known_values), sorted(known_values.keys() & UNLISTED)]) or ["factor"]
    )
    known = json.loads(json.dumps(draw.choice(known_values[name])))
    config[name] = draw.choice([known, other_value(draw, config.get(name, known)), other_value(draw, known), None])
    if config[name] is None and draw.random() < 0.7:
        del config[name]


def make_old(config):
    """As transformers 4 wrote it, in place: what follows from other settings is left out, and RoPE's lie apart."""
    if "sliding_window" in config:
        config.pop("layer_types", None)
    config.pop("no_rope_layers", None)
    rope = config.pop("rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope


def logits_at_once(folder, ids):
    runtime = load(folder, backend="native", threads=1)
    cache = runtime.new_cache()
    assert runtime.reserve(cache, len(ids))
    return runtime.forward([Chunk(cache, ids, len(ids))])[0].logits.copy()


def compare_variations(folder, name, known_values, seeds):
    """For each variation that both sides run, its changes and the largest gap between the logits."""
    save_random(folder, name)
    original, ids, ours = (folder / "config.json").read_text(), IDS[:70], []
    for seed in seeds:
        draw, config = random.Random(f"{name} {seed}"), json.loads(original)
        if draw.random() < 0.4:
            make_old(config)
        for _ in range(draw.randint(1, 4)):
            vary(draw, config, known_values)
        (folder / "config.json").write_text(json.dumps(config))
        try:
            shape = read_architecture(find_checkpoint(folder))
            if shape.window < len(ids):
                continue
            logits = next((logits for known, logits in ours if known == shape), None)
            if logits is None:
                ours.append((shape, logits := logits_at_once(folder, ids)))
        except TokenseamError:
            continue
        try:
            expected = expected_logits(reference(folder), ids)
        except Exception:  # There is nothing to compare with where transformers cannot run the config.
            continue
        before = json.loads(original)
        changes = {
            key: config.get(key, "removed") for key in config | before if config.get(key, 0) != before.get(key, 0)
        }
        if np.isfinite(expected).all():
            yield changes, np.abs(logits - expected).max() / max(expected.std(), 1)


@pytest.mark.parametrize("name", ALL)
def test_a_varied_config_gives_transformers_logits_or_is_refused(tmp_path, name, known_values):
    gaps = list(compare_variations(tmp_path, name, known_values, range(12)))
    assert gaps
    assert [changes for changes, gap in gaps if not gap < 0.001] == []


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_llama_cannot_turn_a_part_of_each_head(tmp_path, is_inner):
    save_random(tmp_path, "llama")
    share = {"partial_rotary_factor": 0.5}
    edit_config(tmp_path, **{"rope_parameters": share} if is_inner else share)
    with pytest.raises(TokenseamError, match="would ignore its partial_rotary_factor"):
        load(tmp_path, backend="native")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {"original_max_position_embeddings": 100}) for name in ("llama 3", "qwen2 with yarn", "olmo3")),
        *((name, {"original_max_position_embeddings": 16}) for name in ("phi3 with longrope", "ministral3")),
        ("gemma3", {"rope_parameters": {"full_attention": {"rope_type": "default"}, "sliding_attention": {}}}),
        ("phi3 with longrope", {"rope_scaling": LONGROPE | {"rope_type": "default", "partial_rotary_factor": 0.5}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_rope_settings_that_disagree_or_are_left_out(tmp_path, name, changes):
    save_random(tmp_path, name)
    edit_config(tmp_path, **changes)
    assert_close(our_logits(load(tmp_path, backend="native")), expected_logits(reference(tmp_path)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "default", "attention_factor": 2.0}}, "ignore the attention_factor"),
        ("llama", {"rope_scaling": {"full_attention": YARN}}, "ignore the full_attention"),
        ("llama", {"is_causal": None}, "is_causal is not supported"),
        ("llama with biases", {"attention_bias": False}, "bias, for which its config has no use"),
        ("olmo3", {"rope_parameters": YARN}, "an object for each type of layer"),
        ("gemma2", {"attn_logit_softcapping": 0.0}, "must be positive, or null"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 32.0}}, "no band of frequencies"),
        ("phi3 with longrope", {"original_max_position_embeddings": 1}, "must be a whole number"),
    ],
)
def test_settings_that_transformers_would_read_otherwise_are_refused(tmp_path, name, changes, message):
    save_random(tmp_path, name)
    edit_config(tmp_path, **changes)
    with pytest.raises(TokenseamError, match=message):
        load(tmp_path, backend="native")


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_adding_yarn_extends_the_window(tmp_path, backend):
    save_random(tmp_path, "qwen3", max_position_embeddings=40)
    edit_config(tmp_path, rope_scaling=YARN | {"factor": 4.0})
    loaded = load_runtime(find_checkpoint(tmp_path), backend, "float32", cache_size=0.01)
    assert loaded.window == 128
    assert_close(our_logits(loaded.runtime), expected_logits(reference(tmp_path)))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_yarn_does_not_extend_a_table_of_positions(tmp_path, backend):
    save_random(tmp_path, "gpt2")
    edit_config(tmp_path, rope_scaling=YARN | {"factor": 100.0})
    assert load_runtime(find_checkpoint(tmp_path), backend, "float32", cache_size=0.01).window == 256


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mixtral", "rms_norm_eps"),
        ("mixtral", "rope_theta"),
        ("gpt2", "layer_norm_epsilon"),
        ("granite", "residual_multiplier"),
        ("gemma2", "query_pre_attn_scalar"),
        ("glm4_moe", "routed_scaling_factor"),
    ],
)
def test_null_does_not_stand_for_another_familys_default(tmp_path, kind, name):
    config = transformers.AutoConfig.for_model(kind).to_dict() | {"rope_parameters": None, name: None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TokenseamError, match=f"{name} must be a number"):
        read_architecture(find_checkpoint(tmp_path))
