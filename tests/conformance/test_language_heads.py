"""Each head of the hub, with tiny random weights, against the call that its model card shows."""

import numpy as np
import pytest
import torch
from PIL import Image

import conceptlens as cl
from tests.conformance.oracle import assert_explains, class_log_odds
from tests.conformance.test_transformers import (
    BYTES,
    NO_SEGMENTS,
    PATCHES,
    SEQ2SEQ,
    SMALL,
    TOKENIZER,
    TOKENS,
    built,
    text_model,
    transformers,
)

QUIET = {"progress": False}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
LABELS = {"id2label": {0: "O", 1: "B-PET", 2: "I-PET"}}


def written(text, mask, filler="[MASK]"):
    flags = iter(mask)
    words = [word if word == "[MASK]" or next(flags) else filler for word in text.split()]
    return " ".join(filter(None, words))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_an_answer_has_the_probability_of_its_start_times_that_of_its_end(name, tmp_path):
    model, tokenizer = text_model(name, "QuestionAnswering", num_labels=2)
    question, context = "good dog", "cat runs very bad"

    def chances(mask):
        pair = written(question, mask[:2]), written(context, mask[2:])
        output = model(**tokenizer(*pair, return_tensors="pt"))
        allowed = [0, 4, 5, 6, 7]
        start, end = (each[0, allowed].double().softmax(0) for each in output.values())
        return torch.outer(start, end)[1:, 1:].triu()

    folder = saved(tmp_path, model, tokenizer)
    given = cl.explain(
        folder, (question, context), target="runs very", score="probability", **QUIET
    )
    assert_explains(given, lambda mask: chances(mask)[1, 2])
    start, end = divmod(int(chances([True] * 6).argmax()), 4)
    default = cl.explain(model, (question, context), tokenizer=tokenizer, **QUIET)
    assert default.target_name == " ".join(context.split()[start : end + 1])
    assert_explains(default, lambda mask: chances(mask)[start, end].logit())
    with pytest.raises(cl.ConceptLensError, match="not in the context"):
        cl.explain(folder, (question, context), target="dog")
    with pytest.raises(cl.ConceptLensError, match=r"Give \(question, context\)"):
        cl.explain(folder, context)


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_an_entity_is_read_at_its_own_token(name, tmp_path):
    model, tokenizer = text_model(name, "TokenClassification", **LABELS)
    text = "good dog runs very"

    def logits(mask):
        return model(**tokenizer(written(text, mask), return_tensors="pt")).logits

    folder = saved(tmp_path, model, tokenizer)
    e = cl.explain(folder, text, target="dog=B-PET", **QUIET)
    assert e.target_name == "dog: B-PET"
    assert_explains(e, lambda mask: class_log_odds(logits(mask)[:, 2], 1))
    with pytest.raises(cl.ConceptLensError, match="neither a label nor words"):
        cl.explain(folder, text, target="cat")


def tagger(words, tags):
    """Gives each word its tag with a probability over 0.99, and the later words the higher."""
    labels = list(dict.fromkeys(["O", *tags, "B-LOC", "I-LOC"]))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(vocabulary)})
    settings = {**SMALL, "num_hidden_layers": 0, "id2label": dict(enumerate(labels))}
    model = transformers.BertForTokenClassification(transformers.BertConfig(**settings)).eval()
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.fill_("LayerNorm.weight" in name)
        for k, tag in enumerate(tags):
            row = model.bert.embeddings.word_embeddings.weight[5 + k]
            row[labels.index(tag)], row[-1] = 1, 0.6 / (1 + k)
        model.classifier.weight.copy_(2 * torch.eye(len(labels), 16))
    return model, tokenizer


@pytest.mark.parametrize(
    ("text", "tags", "entity"),
    [
        ("mara in new york now", "B-PER O B-LOC I-LOC O", "new york: B-LOC"),
        ("mara in new york now", "I-PER O I-LOC I-LOC O", "new york: I-LOC"),
        ("to oslo new york now", "O I-LOC B-LOC I-LOC O", "new york: B-LOC"),
        ("to oslo new york now", "O S-LOC B-LOC E-LOC O", "new york: B-LOC"),
        ("mara to new york oslo", "U-PER O B-LOC L-LOC U-LOC", "oslo: U-LOC"),
        ("mara new york now", "PER LOC LOC O", "new york: LOC"),
        ("他去了北京吗", "O O O B-LOC I-LOC O", "北京: B-LOC"),
    ],
)
def test_an_entity_starts_where_its_label_scheme_says(text, tags, entity):
    model, tokenizer = tagger(text.split() if " " in text else text, tags.split())
    for target in (None, "LOC"):
        e = cl.explain(model, text, tokenizer=tokenizer, target=target, score="probability")
        assert e.target_name == entity and e.prediction > 0.98


def test_a_letter_of_two_tokens_is_read_at_the_first():
    model = built("TokenClassification", "roberta", {**SMALL, **LABELS, "vocab_size": len(BYTES)})
    e = cl.explain(model, "Łodz is", tokenizer=BYTES, target="Łodz=B-PET", **QUIET)
    own = model(**BYTES("Łodz is", return_tensors="pt")).logits[:, 1]
    assert e.prediction == pytest.approx(class_log_odds(own, 1).item(), abs=1e-5)


def test_a_model_that_finds_no_answer_is_explained_by_that():
    model, tokenizer = text_model("bert", "QuestionAnswering", num_labels=2, num_hidden_layers=0)
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[2, 0], model.qa_outputs.weight[:, 0] = 30, 4
    e = cl.explain(model, ("dog", "cat runs"), tokenizer=tokenizer, score="probability", **QUIET)
    assert e.target_name == "no answer" and e.prediction > 0.99


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_blank_is_read_at_its_place_and_is_no_player(name, tmp_path):
    model, tokenizer = text_model(name, "MaskedLM")
    text = "good [MASK] runs very"
    e = cl.explain(saved(tmp_path, model, tokenizer), text, target="dog", **QUIET)
    assert (e.players, e.target_name) == (("good", "runs", "very"), "dog")

    def score(mask):
        logits = model(**tokenizer(written(text, mask), return_tensors="pt")).logits
        return class_log_odds(logits[:, 2], 5)

    assert_explains(e, score)
    with pytest.raises(cl.ConceptLensError, match="has 0"):
        cl.explain(model, "good dog", tokenizer=tokenizer)


def test_a_head_that_reads_one_place_refuses_whatever_moves_it():
    model, tokenizer = text_model("bert", "TokenClassification", **LABELS)
    for options in ({"baseline": "remove"}, {"players": cl.Spans(["good"])}):
        with pytest.raises(cl.ConceptLensError, match="kept in its place"):
            cl.explain(model, "good dog runs", tokenizer=tokenizer, **options)
    with pytest.raises(cl.ConceptLensError, match="kept in its place"):
        cl.compare_baselines(model, "good dog", tokenizer=tokenizer, baselines=["mask", "remove"])
    own = cl.explain(
        model, "good dog", tokenizer=tokenizer, baseline="remove", score=lambda o: o.logits[:, 0, 1]
    )
    assert own.score == "custom"


def encoder_decoder(name):
    settings = {**TOKENS, **(T5 if name == "t5" else SEQ2SEQ), "decoder_start_token_id": 0}
    return built("Seq2SeqLM", name, settings)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_gives_its_target_the_likelihood_of_its_own_loss(name, tmp_path):
    model, text = encoder_decoder(name), "good dog runs"

    def score(mask):
        labels = NO_SEGMENTS(text_target="very bad cat", return_tensors="pt")["input_ids"][:, :-1]
        output = model(**NO_SEGMENTS(written(text, mask), return_tensors="pt"), labels=labels)
        return output.logits[0].log_softmax(1)[range(4), labels[0]][1:].sum()

    folder = saved(tmp_path, model, NO_SEGMENTS)
    e = cl.explain(folder, text, target="very bad cat", score="log_probability", **QUIET)
    assert_explains(e, score)
    np.testing.assert_allclose(e.answer.effects.sum(axis=0), e.shapley(), atol=1e-6)


def test_an_encoder_decoder_explains_its_own_greedy_reply():
    model, said = encoder_decoder("t5"), [0, 2]
    inputs = NO_SEGMENTS("good dog", return_tensors="pt")
    while len(said) < 66 and said[-1] != 3:
        said.append(
            int(model(**inputs, decoder_input_ids=torch.tensor([said])).logits[0, -1].argmax())
        )
    e = cl.explain(model, "good dog", tokenizer=NO_SEGMENTS, **QUIET)
    assert e.target_name == NO_SEGMENTS.decode([k for k in said[2:] if k != 3] or [3])
    assert any("cut at 64" in note for note in e.notes) == (said[-1] != 3)


def test_a_tokenizer_with_no_offsets_has_its_words_deleted(tmp_path):
    model, tokenizer = (
        built("Seq2SeqLM", "t5", T5 | {"decoder_start_token_id": 0}),
        transformers.ByT5Tokenizer(),
    )

    def score(mask):
        text = " ".join(
            word * int(kept) for word, kept in zip(("a", "big", "dog"), mask, strict=True)
        )
        batch = tokenizer(text, text_target="ok", return_tensors="pt")
        return model(**batch).logits[0].log_softmax(1)[range(2), batch["labels"][0, :2]].sum()

    options = {"target": "ok", "score": "log_probability", **QUIET}
    assert_explains(cl.explain(model, "a big dog", tokenizer=tokenizer, **options), score)


def test_a_translator_needs_its_target_language():
    vocabulary = {w: k for k, w in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"abc"])}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn")
    model = built("Seq2SeqLM", "m2m_100", {**SEQ2SEQ, "vocab_size": len(tokenizer)})
    options = {"tokenizer": tokenizer, "target": "c", "score": "log_probability", **QUIET}
    with pytest.raises(cl.ConceptLensError, match="tgt_lang"):
        cl.explain(model, "a b", **options)
    tokenizer.tgt_lang = "fra_Latn"
    batch = tokenizer("a b", text_target="c", return_tensors="pt")
    own = model(**batch).logits[0].log_softmax(1).gather(1, batch["labels"].T)[1:-1].sum()
    assert cl.explain(model, "a b", **options).prediction == pytest.approx(own.item(), abs=1e-4)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_an_embedding_model_gives_the_cosine_under_its_own_pooling(pooling, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    torch.manual_seed(0)
    body = transformers.BertModel(transformers.BertConfig(**TOKENS, **SMALL)).eval()
    own = library.SentenceTransformer(saved(tmp_path / "body", body, TOKENIZER))
    own[1], own.max_seq_length = type(own[1])(16, pooling), 8
    own.save(folder := str(tmp_path / "whole"), create_model_card=False)

    def embedded(text):
        states = body(**TOKENIZER(text, return_tensors="pt")).last_hidden_state[0]
        return states.mean(0) if pooling == "mean" else states[0]

    def cosine(mask):
        sides = written("good dog", mask[:2], ""), written("very bad cat", mask[2:], "")
        return torch.cosine_similarity(*map(embedded, sides), dim=0)

    for model in (folder, own):
        e = cl.explain(model, ("good dog", "very bad cat"), **QUIET)
        assert (e.score, e.evaluations, e.path) == ("cosine", 4 + 8, "shared")
        assert_explains(e, cosine)
    with pytest.raises(cl.ConceptLensError, match="nothing is truncated"):
        cl.explain(folder, ("dog", "cat " * 7))
    with pytest.raises(cl.ConceptLensError, match="compares two texts"):
        cl.explain(folder, "good dog")


def embedder(family, folder):
    library = pytest.importorskip("sentence_transformers")
    parts = library.sentence_transformer.modules
    torch.manual_seed(0)
    kind = {"sparse": "BertForMaskedLM"}.get(family, "BertModel")
    body = getattr(transformers, kind)(transformers.BertConfig(**TOKENS, **SMALL))
    if family == "causal":
        body = text_model("qwen3", "CausalLM", tie_word_embeddings=True)[0]
    body = saved(folder / "body", body, TOKENIZER)
    if family in ("sparse", "several vectors"):
        return (library.SparseEncoder if family == "sparse" else library.MultiVectorEncoder)(body)
    modules = [parts.Transformer(body), parts.Pooling(16)]
    if family == "static":
        copy = transformers.AutoTokenizer.from_pretrained(body)
        modules = [parts.StaticEmbedding(copy, embedding_dim=8)]
    similarity = family if family in ("dot", "euclidean") else None
    model = library.SentenceTransformer(modules=modules, similarity_fn_name=similarity)
    if family == "adapter":
        tuning = {"target_modules": ["query"], "init_lora_weights": False}
        model.add_adapter(pytest.importorskip("peft").LoraConfig(**tuning))
    return model


@pytest.mark.parametrize(
    "family", ["dot", "euclidean", "sparse", "several vectors", "static", "adapter", "causal"]
)
def test_an_embedding_model_has_its_own_modules_and_similarity(family, tmp_path):
    own = embedder(family, tmp_path)
    own.save(folder := str(tmp_path / "whole"), create_model_card=False)
    if family == "causal":  # As such models are published.
        config = tmp_path / "whole" / "config.json"
        config.write_text(config.read_text().replace("Qwen3Model", "Qwen3ForCausalLM"))

    def similarity(mask):
        first, second = written("good dog", mask[:2], ""), written("bad cat", mask[2:], "")
        return own.similarity(own.encode_query([first]), own.encode_document([second]))

    for model in (folder, own):
        e = cl.explain(model, ("good dog", "bad cat"), **QUIET)
        assert e.path == "shared" and e.score.startswith(own.similarity_fn_name)
        assert_explains(e, similarity)


def test_a_query_is_never_cut_to_its_own_length(tmp_path):
    own = embedder("dot", tmp_path)
    own[0].query_length = 4
    assert cl.explain(own, ("good dog", "very bad cat"), **QUIET).method == "exact"
    with pytest.raises(cl.ConceptLensError, match="accepts 4"):
        cl.explain(own, ("very bad cat", "good dog"))


def test_a_cross_encoder_is_explained_by_its_own_prediction(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    own = library.CrossEncoder(
        saved(tmp_path, *text_model("bert", "SequenceClassification", num_labels=1))
    )

    def chance(mask):
        return own.predict([(written("good dog", mask[:2], ""), written("bad cat", mask[2:], ""))])[
            0
        ]

    assert_explains(cl.explain(own, ("good dog", "bad cat"), score="probability", **QUIET), chance)


def test_a_model_that_takes_patches_gets_them_as_from_its_own_processor(tmp_path):
    torch.manual_seed(0)
    text = {**SMALL, "vocab_size": len(BYTES), "max_position_embeddings": 12}
    vision = {**SMALL, "patch_size": 4, "num_patches": 16}
    config = transformers.Siglip2Config(text_config=text, vision_config=vision)
    model = transformers.Siglip2Model(config).eval()
    processor = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=16)
    photo = PHOTO.resize((24, 12))
    tokens = BYTES(["a cat"], return_tensors="pt", padding="max_length", max_length=12)["input_ids"]
    own = model(input_ids=tokens, **processor(images=photo, return_tensors="pt")).logits_per_image
    folder = saved(tmp_path, model, processor, BYTES)
    e = cl.explain(folder, {"image": photo, "text": "a cat"}, players=cl.Patches(2), **QUIET)
    assert e.prediction == pytest.approx(own.item(), abs=1e-5) and e.path == "shared"


def image_text_model(name, folder):
    torch.manual_seed(0)
    text = {**SMALL, **TOKENS, "max_position_embeddings": 12}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=PATCHES)
    model = transformers.AutoModel.from_config(config).eval()
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    return model, processor, saved(folder, model, processor, NO_SEGMENTS)


def card_logits(model, pixels, texts):
    is_siglip = model.config.model_type == "siglip"
    padding = {"padding": "max_length", "max_length": 12} if is_siglip else {"padding": True}
    tokens = NO_SEGMENTS(texts, return_tensors="pt", return_attention_mask=not is_siglip, **padding)
    return model(pixel_values=pixels[None], **tokens).logits_per_image


PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))


def quartered(processor, mask):
    pixels = processor(images=PHOTO, return_tensors="pt")["pixel_values"][0]
    return pixels * torch.kron(torch.tensor(mask).reshape(2, 2).float(), torch.ones(8, 8))


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_regions_and_words_are_exact_from_the_passes_of_each_tower(name, tmp_path):
    model, processor, folder = image_text_model(name, tmp_path)
    bundle, passes = cl.load_model(folder), []
    for tower in (bundle.model.vision_model, bundle.model.text_model):
        tower.register_forward_hook(lambda _, __, output: passes.append(len(output[0])))
    x = {"image": PHOTO, "text": "good dog runs"}
    e = cl.explain(bundle, x, players={"image": cl.Patches(2)}, baseline="zero", budget=24, **QUIET)
    assert e.players == ("cell 0", "cell 1", "cell 2", "cell 3", "good", "dog", "runs")
    assert (e.method, e.evaluations, e.score) == ("exact", 16 + 8, "logit")
    assert sum(passes) <= 16 + 8 + 12  # The ends and the checks run whole.

    def logit(mask):
        caption = written(x["text"], mask[4:], "")
        return card_logits(model, quartered(processor, mask[:4]), [caption])

    assert_explains(e, logit)
    assert "Words and their regions" in cl.report(cl.load(cl.save(e, tmp_path / "e.cl"))).html
    assert len(cl.explain_many(bundle, [x, x], players=cl.Patches(2), **QUIET)) == 2
    with pytest.raises(cl.ConceptLensError, match="class_names="):
        cl.explain(bundle, PHOTO)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_with_labels_an_image_text_model_is_a_classifier(name, tmp_path):
    model, processor, folder = image_text_model(name, tmp_path)
    bundle = cl.load_model(folder, class_names=["dog", "cat", "bad dog"])
    captions = [f"This is a photo of {label}." for label in bundle.class_names]
    e = cl.explain(bundle, PHOTO, players=cl.Patches(2), baseline="zero", target="cat", **QUIET)
    assert_explains(
        e, lambda mask: class_log_odds(card_logits(model, quartered(processor, mask), captions), 1)
    )
    images = torch.randn(60, 3, 16, 16)
    found = cl.tcav(
        bundle, images[:8], concepts={"c": images[8:24] + 1}, random=images[24:], **QUIET
    )
    assert all(layer.startswith("vision_model") for layer in found.layers)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_concepts_take_a_continuation_as_their_target(name):
    """The layer is moved at the prompt's positions alone, and not at those of the target."""
    is_causal, rng = name == "llama", np.random.default_rng(0)
    model = text_model(name, "CausalLM")[0] if is_causal else encoder_decoder(name)
    layer = "model.layers.0" if is_causal else "encoder.block.0"
    texts = [" ".join(rng.choice(["dog", "cat", "runs", "good"], 2 + k % 3)) for k in range(50)]
    options = {"tokenizer": NO_SEGMENTS, "target": "very bad", "score": "log_probability", **QUIET}

    def likelihood(text, shift=0):
        prompt = NO_SEGMENTS(text, return_tensors="pt")["input_ids"]

        def moved(module, arguments, output):
            values = output[0] if isinstance(output, tuple) else output
            values = values + shift * (torch.arange(values.shape[1]) < prompt.shape[1])[:, None]
            return (values, *output[1:]) if isinstance(output, tuple) else values

        with model.get_submodule(layer).register_forward_hook(moved):
            if is_causal:
                logits = model(torch.cat([prompt, torch.tensor([[11]])], 1)).logits
            else:
                logits = model(prompt, decoder_input_ids=torch.tensor([[0, 2, 11]])).logits
        return logits[0, -2:].log_softmax(1)[[0, 1], [11, 10]].sum()

    concept = {"c": [f"sleeps {text}" for text in texts[:20]]}
    found = cl.tcav(
        model,
        texts[:6],
        concepts=concept,
        random=texts[6:],
        layers=layer,
        pooling="mean",
        **options,
    )
    cav, step = found.cavs[layer], torch.zeros((), requires_grad=True)
    direction = torch.tensor(cav.directions[0]).float()
    slopes = [torch.autograd.grad(likelihood(t, step * direction), step)[0] for t in texts[:6]]
    np.testing.assert_allclose(found.sensitivities[0, 0], slopes, rtol=1e-3, atol=1e-5)

    e = cl.concept_interactions(model, texts[0], concepts=cav, baseline=0, **options)
    assert e.prediction == pytest.approx(likelihood(texts[0]).item(), abs=1e-4)
    assert e.intercept != pytest.approx(e.prediction)
    assert cl.discover(model, texts, layer=layer, count=3, **options).target_name == "very bad"

    sentences = ["Good dog runs", "cat runs", "very good"]
    swapped = cl.causal_effect(model, sentences, swap=["dog", "cat"], **options)
    changes = [
        likelihood(t.format("cat")) - likelihood(t.format("dog"))
        for t in ("good {} runs", "{} runs")
    ]
    assert swapped.effects.item() == pytest.approx(sum(changes).item() / 2, abs=1e-4)
    assert "1 inputs contain none" in " ".join(swapped.notes)
