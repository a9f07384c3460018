"""The rt_info of an exported OpenVINO tokenizer, read from its XML without OpenVINO."""

from xml.etree import ElementTree

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError, first_line

TOKENIZER_XML = "openvino_tokenizer.xml"


def read_rt_info(checkpoint: Checkpoint) -> dict[str, str]:
    """The model's own entries, such as eos_token_id and chat_template, or none where there is no such file."""
    if TOKENIZER_XML not in checkpoint.files:
        return {}
    path = checkpoint.path(TOKENIZER_XML)
    try:
        refuse_lfs_pointer(path, "the tokenizer")
        entries = ElementTree.parse(path).findall("rt_info/*[@value]")
    except (OSError, ElementTree.ParseError) as error:
        raise TokenseamError(f"{path} is not valid XML ({first_line(error)}): export the tokenizer again") from error
    return {entry.get("name", entry.tag): entry.attrib["value"] for entry in entries}
