"""Hugging Face architectures with tiny random weights, against their own call on one input."""

import numpy as np
import pytest
import torch

import conceptlens as cl
from tests.conformance.oracle import (
    assert_explains,
    assert_tcav_agrees,
    class_log_odds,
    label_logit,
)

transformers = pytest.importorskip("transformers")

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] dog cat runs sleeps good bad very".split()  # noqa: SIM905
TOKENIZER = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(WORDS)})
NO_SEGMENTS = transformers.BertTokenizer(
    vocab=TOKENIZER.get_vocab(), model_input_names=["input_ids", "attention_mask"]
)
LETTERS = sorted(pytest.importorskip("tokenizers").pre_tokenizers.ByteLevel.alphabet())
BYTES = transformers.RobertaTokenizer(
    vocab={w: k for k, w in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", *LETTERS])},
    merges=[],
)
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.3,
}
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
DECODER = {**SMALL, "num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
SEQ2SEQ |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
SEQ2SEQ |= {f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")}

# An architecture's settings, and a layer for TCAV.
ENCODERS = {
    "bert": (SMALL, "bert.encoder.layer.0"),
    "roberta": ({**SMALL, "type_vocab_size": 2}, "roberta.encoder.layer.0"),
    "xlm-roberta": ({**SMALL, "type_vocab_size": 2}, "roberta.encoder.layer.0"),
    "albert": ({**SMALL, "embedding_size": 8}, "albert.embeddings"),
    "electra": ({**SMALL, "embedding_size": 16}, "electra.encoder.layer.0"),
    "deberta-v2": ({**SMALL, "pooler_hidden_size": 16}, "deberta.embeddings"),
    "convbert": ({**SMALL, "embedding_size": 16}, "convbert.embeddings"),
    "fnet": (SMALL, "fnet.embeddings"),
}
WITHOUT_SEGMENTS = {
    "distilbert": ({**SMALL, "hidden_dim": 16}, "distilbert.transformer.layer.0"),
    "mpnet": (SMALL, "mpnet.embeddings"),
    "modernbert": ({**SMALL, "cls_token_id": 2, "sep_token_id": 3}, "model.embeddings"),
    "xlnet": ({"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}, "sequence_summary"),
    "bart": (SEQ2SEQ, "classification_head.dense"),
}
DECODERS = {
    "gpt2": (SMALL, "transformer.h.0"),
    "llama": (DECODER, "model.layers.0"),
    "mistral": (DECODER, "model.layers.0"),
    "qwen3": (DECODER, "model.layers.0"),
    "gemma2": (DECODER, "model.layers.0"),
    "gpt_neox": (SMALL, "gpt_neox.layers.0"),
    "opt": ({**SMALL, "ffn_dim": 16, "word_embed_proj_dim": 16}, "model.decoder.final_layer_norm"),
    "bloom": ({"hidden_size": 16, "n_layer": 2, "n_head": 2}, "transformer.ln_f"),
}
PATCHES = {**SMALL, "image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
VISION = {
    "vit": (PATCHES, "vit.embeddings"),
    "deit": ({**PATCHES, "architectures": ["DeiTForImageClassification"]}, "deit.embeddings"),
    "beit": (PATCHES, "beit.embeddings"),
    "dinov2": (PATCHES, "dinov2.embeddings"),
    "swin": (
        {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
        "swin.layernorm",
    ),
    "resnet": ({**STAGES, "embedding_size": 8}, "resnet.embedder"),
    "convnext": ({**STAGES, "num_stages": 2, "initializer_range": 0.3}, "convnext.embeddings"),
}
CLASSIFIERS = ENCODERS | WITHOUT_SEGMENTS | DECODERS


def built(auto, name, settings, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **{"num_labels": 3, **settings, **more})
    return getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()


def text_model(name, auto="SequenceClassification", **more):
    settings, _ = CLASSIFIERS[name]
    return built(
        auto, name, {**TOKENS, **settings}, **more
    ), TOKENIZER if name in ENCODERS else NO_SEGMENTS


def masked_sides(sides, present, filler):
    """A literal masking of each side's words."""
    flags = iter(present)
    return [" ".join(word if next(flags) else filler for word in side.split()) for side in sides]


def texts(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[5:], rng.integers(2, 7))) for _ in range(count)]


@pytest.mark.parametrize("baseline", ["mask", "remove"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_text_classifier_is_explained(name, baseline):
    model, tokenizer = text_model(name)
    text, filler = "very good dog runs", "[MASK]" * (baseline == "mask")

    def score(present):
        encoded = tokenizer(*masked_sides([text], present, filler), return_tensors="pt")
        return class_log_odds(model(**encoded).logits, 1)

    assert_explains(
        cl.explain(model, text, tokenizer=tokenizer, baseline=baseline, target=1), score
    )


@pytest.mark.parametrize("baseline", ["mask", "remove"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_pair_is_explained_with_its_segments(name, baseline):
    model, tokenizer = text_model(name)
    pair, filler = ("dog runs", "bad dog sleeps"), "[MASK]" * (baseline == "mask")

    def score(present):
        first, second = masked_sides(pair, present, filler)
        encoded = tokenizer([first], [second], return_tensors="pt")
        return class_log_odds(model(**encoded).logits, 1)

    found = cl.explain(model, pair, tokenizer=tokenizer, baseline=baseline, target=1)
    assert found.players == ("dog", "runs", "bad", "dog (2)", "sleeps")
    assert_explains(found, score)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_without_a_padding_id_is_explained(name):
    model, tokenizer = text_model(name, pad_token_id=None)

    def score(present):
        encoded = tokenizer(*masked_sides(["good dog runs"], present, ""), return_tensors="pt")
        return class_log_odds(model(**encoded).logits, 0)

    found = cl.explain(model, "good dog runs", tokenizer=tokenizer, baseline="remove", target=0)
    assert_explains(found, score)


@pytest.mark.parametrize("name", DECODERS)
def test_a_language_model_is_explained(name):
    model, tokenizer = text_model(name, "CausalLM")

    def score(present):
        encoded = tokenizer(*masked_sides(["good dog runs"], present, ""), return_tensors="pt")
        return class_log_odds(model(**encoded).logits[:, -1], 7)

    found = cl.explain(model, "good dog runs", tokenizer=tokenizer, baseline="remove", target=7)
    assert_explains(found, score)


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_the_problem_type_decides_the_score(problem):
    model, tokenizer = text_model("bert", problem_type=problem)

    def logit(present):
        encoded = tokenizer(*masked_sides(["bad cat"], present, "[MASK]"), return_tensors="pt")
        return label_logit(model(**encoded).logits, 2)

    found = cl.explain(model, "bad cat", tokenizer=tokenizer, target=2)
    assert (found.score, found.notes) == ("output" if problem == "regression" else "log_odds", ())
    assert_explains(found, logit)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_tcav_on_texts_of_mixed_lengths(name):
    model, tokenizer = text_model(name)

    def call(text):
        return class_log_odds(model(**tokenizer(text, return_tensors="pt")).logits, 1)

    sets = texts(5, 0), [f"good {text}" for text in texts(12, 1)], texts(24, 2)
    assert_tcav_agrees(model, CLASSIFIERS[name][1], *sets, call, tokenizer=tokenizer)


@pytest.mark.parametrize("name", DECODERS)
def test_tcav_on_a_language_model(name):
    model, tokenizer = text_model(name, "CausalLM")

    def call(text):
        return class_log_odds(model(**tokenizer(text, return_tensors="pt")).logits[:, -1], 1)

    sets = texts(5, 0), texts(12, 1), texts(24, 2)
    assert_tcav_agrees(model, DECODERS[name][1], *sets, call, tokenizer=tokenizer)


def test_tcav_on_pairs():
    model, tokenizer = text_model("bert")

    def call(pair):
        return class_log_odds(model(**tokenizer(*pair, return_tensors="pt")).logits, 1)

    sets = [list(zip(texts(n, n), texts(n, n + 1), strict=True)) for n in (5, 12, 24)]
    assert_tcav_agrees(model, "bert.embeddings", *sets, call, tokenizer=tokenizer)


@pytest.mark.parametrize("name", VISION)
def test_an_image_classifier(name):
    settings, layer = VISION[name]
    model, images = built("ImageClassification", name, settings), torch.randn(41, 3, 16, 16)

    def call(image):
        return class_log_odds(model(pixel_values=image[None]).logits, 1)

    def score(present):
        return call(images[0] * torch.tensor(present).reshape(2, 2).kron(torch.ones(8, 8)))

    for path in ("plain", "shared"):
        found = cl.explain(model, images[0], players=cl.Patches(2), baseline=0, target=1, path=path)
        assert_explains(found, score)
    assert_tcav_agrees(model, layer, images[:5], images[5:17] + 1, images[17:], call)


def test_a_lora_adapter_is_called_through_its_wrapper():
    peft = pytest.importorskip("peft")
    base, tokenizer = text_model("bert")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()

    def call(text):
        return class_log_odds(model(**tokenizer(text, return_tensors="pt")).logits, 1)

    found = cl.explain(model, "good dog runs", tokenizer=tokenizer, baseline="remove", target=1)
    assert_explains(found, lambda present: call(*masked_sides(["good dog runs"], present, "")))
    sets = texts(5, 0), texts(12, 1), texts(24, 2)
    assert_tcav_agrees(model, "base_model.model.bert.embeddings", *sets, call, tokenizer=tokenizer)
