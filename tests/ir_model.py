"""Rewrites a tiny Llama as a stateful OpenVINO IR, with the inputs and the attention that optimum-cli gives one."""

import json

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino.op.util import Variable, VariableInfo
from safetensors.numpy import load_file


def export_ir(folder, bits=None, stateful=True, id_type=ov.Type.i64):
    """Put the IR in place of model.safetensors. With `bits`, return the weights that the rounded ones stand for."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads
    ids, positions = (_parameter(name, [-1, -1], id_type) for name in ("input_ids", "position_ids"))
    mask = _parameter("attention_mask", [-1, -1])
    beams, sinks = _parameter("beam_idx", [-1], ov.Type.i32), []

    def linear(x, name):
        matrix = tensors[f"{name}.weight"]
        if bits:
            scale = np.abs(matrix).max(1, keepdims=True) / (2 ** (bits - 1) - 1)
            levels = np.rint(matrix / scale).astype(np.int8)
            tensors[f"{name}.weight"] = levels * scale
            matrix = op.multiply(op.convert(op.constant(levels, getattr(ov.Type, f"i{bits}")), ov.Type.f32), scale)
        return op.matmul(x, matrix, False, True)

    def norm(x, name):
        mean = op.add(op.reduce_mean(op.multiply(x, x), [-1], True), np.float32(config["rms_norm_eps"]))
        return op.multiply(op.divide(x, op.sqrt(mean)), tensors[f"{name}.weight"])

    frequencies = np.tile(10_000 ** (-np.arange(0, size, 2) / size), 2).astype(np.float32)
    angles = op.multiply(op.unsqueeze(op.convert(positions, ov.Type.f32), [1, 3]), frequencies)

    def split(x, count, rotated):
        x = op.transpose(op.reshape(x, [0, 0, count, size], True), [0, 2, 1, 3])
        first, second = op.split(x, 3, 2).outputs()
        turned = op.concat([op.negative(second).output(0), first], 3)
        return op.add(op.multiply(x, op.cos(angles)), op.multiply(turned, op.sin(angles))) if rotated else x

    def with_past(new, name):
        if stateful:
            info = VariableInfo()
            info.data_shape = ov.PartialShape([-1, kv_heads, -1, size])
            info.data_type, info.variable_id = ov.Type.f32, name
            variable = Variable(info)
            past = op.read_value(np.zeros((1, kv_heads, 0, size), np.float32), variable)
            new = op.concat([op.gather(past, beams, 0), new], 2)
            sinks.append(op.assign(new, variable))
        group = np.array([1, 1, heads // kv_heads, 1, 1])
        return op.reshape(op.broadcast(op.unsqueeze(new, 2), group, None, "BIDIRECTIONAL"), [0, heads, -1, size], True)

    hidden = op.gather(op.constant(tensors["model.embed_tokens.weight"]), ids, 0)
    bias = op.unsqueeze(op.convert(mask, ov.Type.f32), [1, 2])
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        x = norm(hidden, f"{block}.input_layernorm")
        query = split(linear(x, f"{block}.self_attn.q_proj"), heads, True)
        key, value = (
            with_past(split(linear(x, f"{block}.self_attn.{part}_proj"), kv_heads, part == "k"), f"past.{layer}.{part}")
            for part in "kv"
        )
        attended = op.transpose(op.scaled_dot_product_attention(query, key, value, bias), [0, 2, 1, 3])
        hidden = op.add(hidden, linear(op.reshape(attended, [0, 0, heads * size], True), f"{block}.self_attn.o_proj"))
        x = norm(hidden, f"{block}.post_attention_layernorm")
        inner = op.multiply(op.swish(linear(x, f"{block}.mlp.gate_proj")), linear(x, f"{block}.mlp.up_proj"))
        hidden = op.add(hidden, linear(inner, f"{block}.mlp.down_proj"))
    logits = op.result(linear(norm(hidden, "model.norm"), "lm_head"))
    model = ov.Model([logits], sinks, [ids, mask, positions, beams])
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    (folder / "model.safetensors").unlink()
    return tensors


def _parameter(name, shape, element_type=ov.Type.i64):
    node = op.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node
