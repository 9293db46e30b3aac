"""Models inside torch.compile, DataParallel, PEFT and Lightning, and adapters in folders."""

import lightning
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import conceptlens as cl
from conceptlens.network.network import Network
from conceptlens.readers.models import as_bundle
from tests.readers.test_models import WORDS, bert

IDS = torch.tensor([[2, 5, 6, 3]])
PICTURE = Image.radial_gradient("L").convert("RGB")


class Lit(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.loss = network, nn.CrossEntropyLoss()

    def forward(self, x):
        return self.network(x + 1 if self.training else x)


class TextLit(Lit):
    def forward(self, input_ids, attention_mask=None):
        return self.network(input_ids=input_ids, attention_mask=attention_mask).logits


class KeywordLit(Lit):
    def forward(self, **inputs):
        return self.network(**inputs)


def compiled(model):
    return torch.compile(model, backend="eager")


def adapted(model, *targets, **settings):
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def saved(model, folder):
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={w: k for k, w in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "wrap",
    [compiled, nn.DataParallel, Lit, lambda m: compiled(Lit(m)), lambda m: adapted(m, "fc")],
)
def test_a_wrapped_timm_model_keeps_what_it_brings(wrap):
    model = timm.create_model("test_resnet")
    plain, wrapper = as_bundle(model), wrap(model)
    bundle = as_bundle(wrapper)
    assert bundle.model is wrapper
    assert (bundle.class_names[340], bundle.outputs) == ("zebra", "logits")
    assert torch.equal(bundle.preprocess(PICTURE), plain.preprocess(PICTURE))


@pytest.mark.parametrize("wrap", [compiled, TextLit, KeywordLit, lambda m: adapted(m, "query")])
def test_a_wrapped_text_model_keeps_what_it_brings(tmp_path, wrap):
    folder = saved(bert(problem_type="multi_label_classification"), tmp_path)
    bundle = as_bundle(wrap(transformers.BertForSequenceClassification.from_pretrained(folder)))
    assert (bundle.class_names, bundle.outputs) == (("sad", "glad"), "multi_label_logits")
    assert bundle.tokenizer("not bad")["input_ids"] == IDS[0].tolist()


@pytest.mark.parametrize(
    "forward", [lambda self, x: self.network(x / 255), lambda self, x: self.network(x).sigmoid()]
)
def test_a_lightning_module_that_does_more_says_so(forward):
    wrapper = type("Own", (Lit,), {"forward": forward})(timm.create_model("test_resnet"))
    with pytest.warns(UserWarning, match="Own does more than call its network"):
        bundle = as_bundle(wrapper)
    assert (bundle.preprocess, bundle.outputs) == (None, None)


def test_an_exported_program_is_its_module():
    model, x = nn.Linear(3, 2), torch.ones(4, 3)
    program = torch.export.export(model, (x,))
    for given in (program, cl.ModelBundle(model=program, name="mine")):
        assert torch.equal(as_bundle(given).model(x), model(x))


@pytest.mark.parametrize(("labels", "own_config"), [(2, False), (5, False), (5, True)])
def test_an_adapter_with_its_own_head(tmp_path, labels, own_config):
    base = saved(bert(transformers.BertModel), tmp_path / "base")
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(
        base,
        id2label=dict(enumerate("abcde"[:labels])),
        problem_type="multi_label_classification",
    )
    model = adapted(tuned, "query", task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    if own_config:
        tuned.config.save_pretrained(tmp_path / "adapter")
    bundle = cl.load_model(tmp_path / "adapter", device="cpu")
    torch.testing.assert_close(bundle.model(IDS).logits, model(IDS).logits, rtol=1e-6, atol=0)
    assert bundle.tokenizer("not bad")["input_ids"] == IDS[0].tolist()
    assert (bundle.name, len(bundle.class_names)) == ("adapter", labels)
    assert bundle.outputs == ("multi_label_logits" if own_config else None)


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|save_embedding_layers)")
@pytest.mark.parametrize("kind", ["lora", "prompt", "added word"])
def test_an_adapter_of_a_language_model(tmp_path, kind):
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1)
    base = saved(transformers.GPT2LMHeadModel(config), tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if kind == "added word":
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["good"])
        tokenizer.save_pretrained(tmp_path / "adapter")
        model.resize_token_embeddings(len(tokenizer))
    if kind == "prompt":
        settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(model, settings).eval()
    else:
        model = adapted(model, "c_attn")
    model.save_pretrained(tmp_path / "adapter")
    bundle = cl.load_model(f"hf:{tmp_path / 'adapter'}", device="cpu")
    torch.testing.assert_close(bundle.model(IDS).logits, model(IDS).logits, rtol=1e-6, atol=0)
    assert Network(bundle).outputs == "next_token"
    assert bundle.class_names[-1] == ("good" if kind == "added word" else "bad")


def test_an_adapter_that_leaves_a_layer_untrained_is_refused(tmp_path):
    base = saved(bert(transformers.BertForMaskedLM), tmp_path / "base")
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapted(tuned, "query", task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    with pytest.raises(cl.ConceptLensError, match=r"pooler.*noise"):
        cl.load_model(tmp_path / "adapter")
