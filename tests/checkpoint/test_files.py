"""A model on disk, named or copied in the ways that go wrong."""

import pytest
from tiny_model import write_tiny_llama

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.weights import Weights, weight_paths


def read_weights(checkpoint):
    return Weights(checkpoint.name, weight_paths(checkpoint))


@pytest.mark.parametrize(
    "model",
    [
        "",
        "./missing",
        "/missing",
        "a/b/c",
        "a/b:",
        "llama3:8b",
        "./a:Q4_0",
        "~no-such-user/a",
        pytest.param("a" * 5000, id="long"),
    ],
)
def test_a_missing_folder_is_not_looked_for_on_the_hub(model):
    with pytest.raises(TokenseamError, match="no model at"):
        find_checkpoint(model)


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(TokenseamError, match="Hub ids only"):
        find_checkpoint(tmp_path, "main")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_one_file_of_a_model_points_to_its_folder(tmp_path, file):
    with pytest.raises(TokenseamError, match="give its folder"):
        find_checkpoint(write_tiny_llama(tmp_path, 100) / file)


def test_the_hubs_cache_folder_points_to_the_id(tmp_path):
    (tmp_path / "models--a--b" / "snapshots").mkdir(parents=True)
    with pytest.raises(TokenseamError, match="give a/b"):
        find_checkpoint(tmp_path / "models--a--b")


def test_a_broken_link_is_not_taken_for_an_absent_file(tmp_path):
    (tmp_path / "generation_config.json").symlink_to("../../blobs/absent")
    with pytest.raises(TokenseamError, match="link to a file that is missing"):
        find_checkpoint(tmp_path).config("generation_config.json")


def test_weights_that_git_has_not_fetched(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(TokenseamError, match="git lfs pull"):
        read_weights(find_checkpoint(tmp_path))


def test_weights_under_another_name_are_pointed_out(tmp_path):
    (tmp_path / "model (1).safetensors").touch()
    with pytest.raises(TokenseamError, match=r"rename model \(1\)"):
        read_weights(find_checkpoint(tmp_path))


def test_weights_that_cannot_be_read_are_not_called_truncated(tmp_path):
    checkpoint = find_checkpoint(write_tiny_llama(tmp_path, 100))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(TokenseamError, match="cannot read"):
        read_weights(checkpoint)
