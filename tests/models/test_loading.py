import hashlib
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from rlqual.errors import InputError
from rlqual.models.folders import TINY_MODELS, locate, weight_files_sha256
from rlqual.models.pretrained import load_model, load_tokenizer


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(locate("tiny"), tmp_path / "model")


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_tiny_model_is_the_same_wherever_it_is_built(name, tmp_path, monkeypatch):
    first = locate(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    second = locate(name)
    assert list(second.parent.iterdir()) == [second] != [first]
    assert weight_files_sha256(second) == hashlib.sha256((first / "model.safetensors").read_bytes()).hexdigest()


def test_the_tiny_model_has_the_traps_of_real_ones(folder):
    tokenizer, model = load_tokenizer(folder), load_model(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert tokenizer(chat).input_ids[:2] == [tokenizer.bos_token_id] * 2
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    letters, merged = tokenizer.convert_tokens_to_ids(["a", "t"]), tokenizer.convert_tokens_to_ids(["at"])
    assert tokenizer.decode(letters) == tokenizer.decode(merged) == "at"
    assert "<stop>" in tokenizer.all_special_tokens
    assert (model.config.attention_dropout, model.generation_config.temperature, model.training) == (0.1, 0.1, False)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_digest_of_a_model_in_several_files_covers_each(folder, tmp_path):
    load_model(folder).save_pretrained(tmp_path / "split", max_shard_size="50KB")
    before, last = weight_files_sha256(locate(str(tmp_path / "split"))), max((tmp_path / "split").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    assert weight_files_sha256(tmp_path / "split") != before
    last.unlink()
    with pytest.raises(InputError, match=f"lacks {last.name}"):
        locate(str(tmp_path / "split"))


def test_no_kernel_is_fetched_from_the_hub(folder):
    assert not load_model(folder).use_kernels


def test_remote_code_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="runs no remote code"):
        load_model(folder)
    assert not (folder / "ran").exists()


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: t.clone() for name, t in tensors.items() if name != "model.norm.weight"}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot load the configuration"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "cannot load the weights"),
        (drop_a_tensor, "such as model.norm.weight"),
    ],
)
def test_an_unusable_folder_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        load_model(locate(str(folder)))
