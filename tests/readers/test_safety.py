"""Nothing in a model's files runs unasked. Each trap here only creates an empty file."""

import json
import os
import pickle
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.models import load_model
from conceptlens.readers.tables import read_table
from conceptlens.readers.weights import read_checkpoint


class Trap:
    def __init__(self, folder):
        self.mark = folder / "ran"

    def __reduce__(self):
        return open, (str(self.mark), "w")


@pytest.fixture
def trap(tmp_path):
    return Trap(tmp_path)


@pytest.fixture
def folder(tmp_path):
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nnot\nbad")
    return tmp_path / "bert"


def test_the_trap_works(trap):
    pickle.loads(pickle.dumps(trap)).close()
    assert trap.mark.exists()


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda content, file: torch.save(content, file, _use_new_zipfile_serialization=False),
        lambda content, file: file.write_bytes(pickle.dumps(content, protocol=2)),
    ],
    ids=["zip", "legacy", "pickle"],
)
def test_a_weights_file(tmp_path, trap, save, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    save({"weight": torch.ones(1), "settings": trap}, tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match="could run code"):
        read_checkpoint(tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match="could run code"):
        load_model(tmp_path / "w.pt")
    assert not trap.mark.exists()


class Restored:
    """Acts when its state is set, with no call in the pickle."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __setstate__(self, state):
        Path(state["mark"]).touch()


def test_an_object_beside_the_weights_is_never_built(tmp_path, trap):
    torch.save({"weight": torch.ones(1), "settings": Restored(trap.mark)}, tmp_path / "w.pt")
    allowed = torch.serialization.get_safe_globals()
    assert read_checkpoint(tmp_path / "w.pt") == {"": {"weight": torch.ones(1)}}
    assert not trap.mark.exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    torch.load(tmp_path / "w.pt", weights_only=False)
    assert trap.mark.exists()


def test_a_pickle_in_an_adapter(folder, trap):
    config = peft.LoraConfig(task_type="SEQ_CLS", base_model_name_or_path=str(folder))
    config.save_pretrained(folder.parent / "adapter")
    torch.save({"classifier.weight": trap}, folder.parent / "adapter/adapter_model.bin")
    with pytest.raises(ConceptLensError, match="could run code"):
        load_model(folder.parent / "adapter")
    assert not trap.mark.exists()


def test_a_pickle_in_a_hugging_face_folder(folder, trap):
    (folder / "model.safetensors").unlink()
    torch.save({"classifier.weight": trap}, folder / "pytorch_model.bin")
    with pytest.raises(ConceptLensError, match="could run code"):
        load_model(folder)
    assert not trap.mark.exists()


def test_a_pickle_in_a_timm_repository(tmp_path, trap, monkeypatch):
    config = {"architecture": "test_resnet", "pretrained_cfg": {"num_classes": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({"fc.weight": trap}, tmp_path / "pytorch_model.bin")

    def download(repo_id, filename, **_):
        if not (tmp_path / filename).exists():
            raise timm.models._hub.EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    with pytest.raises(ConceptLensError, match="could run code"):
        load_model("timm:someone/model")
    assert not trap.mark.exists()


def test_a_release_of_timm_that_would_unpickle_anything(tmp_path, trap, monkeypatch):
    torch.save(trap, tmp_path / "w.bin")
    monkeypatch.setattr(
        timm, "create_model", lambda *_, **__: torch.load(tmp_path / "w.bin", weights_only=False)
    )
    environment = dict(os.environ)
    with pytest.raises(ConceptLensError, match="could run code"):
        load_model("timm:test_resnet")
    assert not trap.mark.exists()
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}),
        ("config.json", {"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
    ],
    ids=["config", "model", "tokenizer"],
)
def test_a_repositorys_code_runs_only_with_the_flag(folder, trap, monkeypatch, file, settings):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder.parent / "modules")
    )
    monkeypatch.setattr("builtins.input", lambda _: "y")
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    (folder / "own.py").write_text(f"open({str(trap.mark)!r}, 'w').close()\nraise SystemError")
    if "model_type" in settings:
        with pytest.raises(ConceptLensError, match="--trust-remote-code"):
            load_model(folder)
    else:
        load_model(folder)  # The library's own classes serve.
    assert not trap.mark.exists()
    with pytest.raises(ConceptLensError, match="SystemError"):
        load_model(folder, trust_remote_code=True)
    assert trap.mark.exists()


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("openpyxl", "tables", b"PK\x03\x04"),
        ("pyarrow.parquet", "tables", b"PAR1"),
        ("timm", "hub", "timm:resnet18"),
        ("torchvision.models", "hub", "torchvision:resnet18"),
        ("transformers", "hub", "hf:someone/model"),
    ],
)
def test_a_missing_extra_gives_its_command(tmp_path, monkeypatch, module, extra, use):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConceptLensError, match=rf"{module}.*pip install .*\[{extra}\]"):
        if isinstance(use, bytes):
            (tmp_path / "table").write_bytes(use)
            read_table(tmp_path / "table")
        else:
            load_model(use)
