import pytest
import torch
from safetensors.torch import save

import khop
from khop.persistence import model_file

STATE = {
    "name": "é",
    "members": [{"w": torch.arange(6.0).view(2, 3).T}, torch.tensor([True]), None],
}


def test_state_round_trip(tmp_path):
    (tmp_path / model_file.FILE_NAME).write_bytes(model_file.serialize(STATE))
    state = model_file.read_state(tmp_path)
    assert state["name"] == "é"
    torch.testing.assert_close(state["members"], STATE["members"])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-3] + b"\x01" + content[-2:], "checksum"),
        (lambda content: content.replace(b"u00e9", b"u00e8"), "checksum"),
        (lambda content: content[:-5], "corrupt"),
        (lambda content: b"", "corrupt"),
        (lambda content: save({"w": torch.ones(1)}), "not a khop model"),
        (lambda content: content.replace(b'format\\": 3', b'format\\": 4'), "Upgrade"),
    ],
)
def test_an_invalid_file_raises_a_data_error(tmp_path, corrupt, message):
    (tmp_path / "file").write_bytes(corrupt(model_file.serialize(STATE)))
    with pytest.raises(khop.DataError, match=message):
        khop.load(tmp_path / "file")
