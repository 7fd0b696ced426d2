import json
import os
import shutil

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A saved one-layer model with tied embeddings, and a tokenizer with a token for each byte."""
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    from support.tiny_models import save_byte_tokenizer, tiny_model

    folder = tmp_path_factory.mktemp("checkpoint")
    settings = {"max_position_embeddings": 1500, "embedding_multiplier": 0.1, "tie_word_embeddings": True}
    model = tiny_model("granitemoe", num_hidden_layers=1, vocab_size=save_byte_tokenizer(folder), **settings)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    import moespec

    return moespec.export(checkpoint, tmp_path_factory.mktemp("exported") / "float32").folder


@pytest.fixture(scope="session")
def torch_model(checkpoint):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


@pytest.fixture
def edit():
    """Sets keys of a JSON file."""
    return lambda path, **keys: path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code, output and errors."""
    from moespec.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["moespec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
