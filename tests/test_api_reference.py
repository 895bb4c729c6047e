"""docs/api.md matches the docstrings, and its functions agree on how a device is passed."""

import pytest

from scripts import write_api_reference as reference


@pytest.fixture(scope="module")
def public_objects():
    return reference.collect_public_objects(reference.load_package())


def test_reference_is_up_to_date(public_objects):
    expected = reference.render_reference(public_objects)
    is_current = reference.REFERENCE_PATH.read_text(encoding="utf-8") == expected
    assert is_current, "docs/api.md is out of date. Run `python scripts/write_api_reference.py`."
    assert str(reference.ROOT / "sercore") not in expected


def test_device_parameters_have_a_default_and_accept_a_string(public_objects):
    parameters = {
        function.path: function.parameters["device"]
        for member in public_objects.values()
        for function in reference.list_functions(member)
        if "device" in function.parameters
    }
    assert "sercore.inference.recogniser.Recogniser.__init__" in parameters
    invalid_paths = [
        path
        for path, parameter in parameters.items()
        if parameter.required or "str" not in str(parameter.annotation).split(" | ")
    ]
    assert not invalid_paths, 'Expected `device: str | torch.device = "auto"`.'


def test_find_used_paths_follows_imports_and_module_attributes():
    source = (
        "from sercore import metrics as scoring\n"
        "from sercore.training import TrainingConfig\n"
        "from torch import nn\n"
        "scoring.compute_scores(sercore.load_corpus(nn.Linear).path)"
    )
    assert set(reference.find_used_paths(source)) == {
        "sercore",
        "sercore.load_corpus",
        "sercore.metrics",
        "sercore.metrics.compute_scores",
        "sercore.training.TrainingConfig",
    }
