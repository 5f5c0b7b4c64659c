import pickle

import pytest

import khop
from khop.models.config import ModelConfig
from khop.options.training import ModelOptions


def test_unset_fields_return_defaults_and_are_not_saved():
    config = ModelConfig(depth=3)
    assert (config.depth, config.hidden) == (3, 64)
    assert "depth" in config and "hidden" not in config
    assert config.to_state() == {"depth": 3}
    assert ModelConfig(hidden=64) != ModelConfig()


def test_merge_prefers_the_set_fields_of_the_right_operand():
    left, right = ModelConfig(hidden=8, depth=3, residual=True), ModelConfig(residual=False, lr=0.1)
    assert left | right == ModelConfig(hidden=8, depth=3, residual=False, lr=0.1)
    assert right | left == ModelConfig(hidden=8, depth=3, residual=True, lr=0.1)
    assert [*(left | right)] == ["hidden", "depth", "residual", "lr"]


def test_merge_and_drop_do_not_modify_the_config():
    config = alias = ModelConfig(hidden=8, epochs=5)
    alias |= ModelConfig(hidden=16)
    assert config.drop("epochs", "steps") == ModelConfig(hidden=8)
    assert config == ModelConfig(hidden=8, epochs=5)


@pytest.mark.parametrize("name", ["hiden", "is_mlp"])
def test_unknown_field_raises(name):
    with pytest.raises(TypeError, match=f"no field '{name}'"):
        ModelConfig(**{name: 1})


def test_from_options_takes_only_the_options_that_the_user_set():
    estimator = khop.NodePredictor(label="y", hidden=64, residual=False, seed=3)
    expected = ModelConfig(hidden=64, residual=False)
    assert ModelConfig.from_options(estimator, ModelOptions) == expected


def test_command_line_lists_the_set_fields_in_order():
    config = ModelConfig(model="gat", lr=0.005, residual=True, label_inputs=False, fanout=[-1, 5])
    expected = "--model gat --lr 0.005 --residual --no-label-inputs --fanout=-1,5"
    assert config.to_command_line() == expected


def test_state_and_pickle_round_trip():
    config = ModelConfig(model="gcn", fanout=[3, 2])
    assert ModelConfig.from_state(config.to_state()) == config
    assert pickle.loads(pickle.dumps(config)) == config
