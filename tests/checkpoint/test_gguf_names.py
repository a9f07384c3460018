import pytest

from tokenseam.checkpoint.gguf_names import is_gguf_model, tagged


def files(names):
    return [f"{name}.gguf" for name in names.split()]


@pytest.mark.parametrize(
    "file",
    files("mtp-m-Q8_0 MTP/mtp-m dflash-m-Q4_K_M eagle3-m dspark-m imatrix_maker imatrix m.imatrix m-7B-imatrix")
    + files("mmproj-F16 m.mmproj-f16 ._m m-00002-of-00002"),
)
def test_what_lies_beside_a_model_is_passed_over(file):
    assert not is_gguf_model(file)


@pytest.mark.parametrize("file", files("m-MTP-Q4_K_M smtp-helper m-IQ4_XS-imatrix imatrix/m-Q4_0 m-00001-of-00002"))
def test_a_model_may_have_those_words_in_its_name(file):
    assert is_gguf_model(file)


@pytest.mark.parametrize(
    ("tag", "offered", "chosen"),
    [
        ("Q4_K_M", "dflash-m-Q4_K_M m-Q4_K_M m-Q4_K_S mmproj-Q4_K_M", "m-Q4_K_M"),
        ("q4_k_m", "m.Q4_K_M m.Q8_0", "m.Q4_K_M"),
        ("F16", "m-BF16 m-F16 mmproj-F16", "m-F16"),
        ("Q4_0", "m-IQ4_0 m-Q4_0_4_8", ""),
        ("Q4_K_M", "m-UD-Q4_K_M m-Q4_K_M m-Q4_K_M-imat", "m-Q4_K_M"),
        ("Q4_K_XL", "m-UD-Q4_K_XL m-Q4_K_M", "m-UD-Q4_K_XL"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M m-Q4_K_M", "m-UD-Q4_K_M"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002 Q8_0/m-Q8_0-00002-of-00002", "Q8_0/m-Q8_0-00001-of-00002"),
        ("Q8_0", "Q8_0/m Q4_0/m", "Q8_0/m"),
        ("Q8_0", "m-q8_0 m-q8_0-00001-of-00002", "m-q8_0-00001-of-00002"),
        ("Q8_0", "m-1B-Q8_0 m-7B-Q8_0 m-7B-Q4_0", "m-1B-Q8_0 m-7B-Q8_0"),
        ("Q8_0", "new/m-Q8_0 old/m-Q8_0", "new/m-Q8_0 old/m-Q8_0"),
        ("m-7B-Q8_0.gguf", "m-1B-Q8_0 m-7B-Q8_0", "m-7B-Q8_0"),
        ("latest", "m-Q4_K_M m-Q8_0", "m-Q4_K_M"),
        ("latest", "m-F16 mmproj-F16", "m-F16"),
        (".*", "m-Q8_0", ""),
    ],
)
def test_a_tag_picks_its_file_and_never_one_of_equals(tag, offered, chosen):
    assert tagged(files(offered), tag) == files(chosen)
