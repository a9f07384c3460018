import gguf_models
import pytest
from byte_model import END, USER, write_byte_model
from gguf import GGUFWriter, TokenType
from gguf_models import byte_metadata
from vocabularies import user

from tokenseam import Codec, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.gguf_metadata import gguf_files


def write_gguf(path):
    writer = GGUFWriter(path, "llama")
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_scores([0.5, -1.0, 2.0, 0.0, 1.5])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<s>", "</s>", "<eot>", "▁a", "<0x0A>"])
    writer.add_token_types([*[TokenType.CONTROL] * 3, TokenType.NORMAL, TokenType.BYTE])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_eot_token_id(2)
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}", "rag": "rag {{ messages[0].content }}"}
    writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_a_gguf_file_gives_its_table_stop_ids_and_templates(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    codec = Codec.load(path)
    assert codec.decode([3, 4, 3, 1]) == "a\n a</s>"
    assert codec.stop_sources == {token: ["GGUF metadata", "llama.cpp"] for token in (1, 2)}
    assert (codec.render_chat(user("hi")), codec.chat_template_origin) == ("<s>hi", "GGUF metadata")
    assert Codec.load(path, "rag").render_chat(user("hi")) == "rag hi"
    with pytest.raises(TokenseamError, match="no token for 'b'"):
        codec.encode_literal("b")


def test_its_metadata_joins_another_tokenizer(tmp_path):
    source = write_byte_model(tmp_path / "source")
    template = {"tokenizer.chat_template": "{{ messages[0].content }}"}
    metadata = byte_metadata(source) | template | {"tokenizer.ggml.eot_token_id": USER}
    (source / "tokenizer_config.json").unlink()
    codec = Codec.load(gguf_models.write_gguf(tmp_path / "model.gguf", metadata), tokenizer=source)
    assert codec.stop_token_ids == {END, USER}
    assert codec.encode_chat(user("the")) == codec.encode("the", False)


def test_several_files_need_a_choice(tmp_path):
    for name in ("a-00001-of-00002", "a-00002-of-00002", "b", "mmproj-b", "b.mmproj-f16", "imatrix", "._b"):
        (tmp_path / f"{name}.gguf").touch()
    assert gguf_files(find_checkpoint(tmp_path)) == ["a-00001-of-00002.gguf", "b.gguf"]
    with pytest.raises(TokenseamError, match=r"2 GGUF files: name one, such as /.*/a-00001"):
        Codec.load(tmp_path)


def test_a_file_that_is_named_is_the_model_whatever_it_is_called(tmp_path):
    assert Codec.load(write_gguf(tmp_path / "mtp-model.gguf")).stop_token_ids == {1, 2}
    assert gguf_files(find_checkpoint(tmp_path)) == []


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"version https://git-lfs", "git lfs pull"), (b"<html>", "does not start with GGUF"), (b"GGUF\1", "version 1")],
)
def test_other_files_under_the_name_are_told_apart(tmp_path, start, message):
    (path := tmp_path / "MODEL.GGUF").write_bytes(start.ljust(99, b"\0"))
    with pytest.raises(TokenseamError, match=message):
        Codec.load(path)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    whole = path.read_bytes()
    for size in range(len(whole)):
        (cut := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(TokenseamError, match="not a whole GGUF file"):
            Codec.load(cut)


@pytest.mark.parametrize(
    ("name", "folder", "stop_ids"),
    [("phi-3", "phi-3-mini", {32000, 32007}), ("deepseek-coder", "deepseek-coder-6.7b-instruct", {32014})],
)
def test_real_files_spell_as_their_originals_do(shared, name, folder, stop_ids):
    codec = Codec.load(shared / f"tokenizers/gguf/ggml-vocab-{name}.gguf")
    original = Codec.load(shared / "tokenizers" / folder).table
    assert codec.table.token_bytes[: len(original.token_bytes)] == original.token_bytes
    assert (codec.table.dummy_space, codec.stop_token_ids) == (original.dummy_space, stop_ids)
