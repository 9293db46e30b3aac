"""One very small real result of every kind, with hostile text wherever a user can give any.

``python tests/storage/samples.py`` writes those that are not yet on record into ``added/``, each
with its table. ``format1/`` is the record of what a release wrote, and is never touched.
``--replace`` rewrites ``added/``, and is only for files that have not been released.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import conceptlens as cl
from conceptlens.auditing.findings import TestedEdit
from conceptlens.cli import main
from conceptlens.edits.kinds.backdrop import Backdrop
from conceptlens.edits.kinds.crop import Crop
from conceptlens.edits.kinds.paste import Paste
from conceptlens.edits.kinds.reframe import Reframe

Named = Iterator[tuple[str, object]]


def hostile(word: str) -> str:
    """A spreadsheet formula, broken TeX, markup, a terminal escape and right-to-left text."""
    return f'=$^${word}</script><img src=x onerror="alert(1)">\x1b[2J\u202eשלום'


NAMES = [hostile(letter) for letter in "abc"]
CLASSES = (hostile("no"), hostile("yes"))
LAYER = hostile("layer")


def bundle(model: object) -> cl.ModelBundle:
    return cl.ModelBundle(model=model, name=hostile("model"), class_names=CLASSES)


def row_model() -> nn.Module:
    """Class 1 wins where the first two of three numbers are large."""
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[0.0, 0, 0], [4, 2, 0]])
    return nn.Sequential(OrderedDict([(LAYER, nn.Tanh()), ("head", head)]))


def picture_model() -> nn.Module:
    maps = nn.Sequential(nn.Conv2d(3, 6, 4, stride=4), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2))
    return nn.Sequential(OrderedDict([(LAYER, maps), ("head", head)]))


def pictures(count: int) -> torch.Tensor:
    """Plain colours, whose thumbnails are small."""
    return torch.rand(count, 3, 1, 1).repeat(1, 1, 8, 8)


def two_logits(scores: object) -> np.ndarray:
    return np.outer(np.asarray(scores, dtype=float), [0, 1])


def games() -> Named:
    game = cl.harsanyi([0, 1, 2, 5, 0, 1, 2, 4], players=NAMES)
    yield "interactions", game
    yield "index", game.index("SII", order=2)


def explanations() -> Named:
    table = pd.DataFrame({NAMES[0]: [1.0, 2, 6], NAMES[1]: NAMES[:1] + NAMES[1:2] * 2, "same": 1})
    rows = bundle(lambda x: two_logits(x[NAMES[0]] * (1 + (x[NAMES[1]] == NAMES[0]))))
    yield "table", cl.explain(rows, table.iloc[0], reference=table)
    yield "many", cl.explain_many(rows, table.set_axis(NAMES), reference=table)

    words = bundle(lambda texts: two_logits([1 + ("not" in t) * ("bad" in t) for t in texts]))
    sentence = f"not {NAMES[0]} bad"
    yield "sampled_text", cl.explain(words, sentence, method="sampled", budget=200, max_concepts=3)

    largest = bundle(lambda x: two_logits(x.reshape(len(x), -1).max(axis=1)))
    rng, zero = np.random.default_rng(0), {"baseline": "zero", "max_concepts": 3}
    parts = cl.Regions(np.arange(12) // 4, names=NAMES)
    yield "cloud", cl.explain(largest, rng.random((12, 3)), players=parts, **zero)
    yield "series", cl.explain(largest, rng.random((2, 12)), players=parts, **zero)
    baselines = {NAMES[0]: 0.0, NAMES[1]: 0.5}
    yield "baselines", cl.compare_baselines(largest, np.ones(3), players=NAMES, baselines=baselines)


def tables() -> Named:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(4, size=(600, 3)).astype(float), columns=NAMES)
    labels = (table[NAMES[0]] + table[NAMES[1]] > 3).astype(int)
    tree = DecisionTreeClassifier(max_depth=2, random_state=0).fit(table, labels)
    model = dataclasses.replace(bundle(tree), class_names=None)
    yield "tree_row", cl.explain(model, table.iloc[[0]], reference=table[:8])
    yield "counterfactuals", cl.counterfactuals(model, table.iloc[[0]], reference=table[:40])
    yield "row_audit", cl.audit(model, table, labels, groups=table[NAMES[0]] > 1)
    yield "masked_row", cl.explain(model, table.iloc[[0]], reference=table, baseline="mean")
    rows = rng.random((12, 14))
    summed = bundle(lambda x: two_logits(x.sum(axis=1)))
    yield "walked_row", cl.explain_many(summed, rows, reference=rng.random((100, 14)))[0]
    effect = cl.causal_effect(model, table, concept_labels=table > 1)
    yield "adjusted_effects", effect


def studies() -> Named:
    rows = torch.randn(12, 3)
    early, final = (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(2))
    question = {"inputs": rows[:4], "labels": [0, 1, 0, 1], "players": NAMES, "reference": rows}
    study = cl.study(bundle(final), checkpoints={hostile("early"): early}, **question)
    yield "study", study
    other = cl.study(bundle(early), attack=None, **question)
    yield "studies", cl.compare_studies({NAMES[0]: study, NAMES[1]: other})


def concept_sets() -> dict[str, torch.Tensor]:
    return {name: torch.randn(12, 3) + 3 * torch.eye(3)[k] for k, name in enumerate(NAMES[:2])}


def directions() -> Named:
    model, rows = bundle(row_model()), torch.randn(60, 3)
    table = pd.DataFrame(rows.numpy(), columns=NAMES)
    concepts = cl.Concepts(torch.eye(3), names=NAMES, layer=LAYER)
    yield "concepts", concepts
    test = {"concepts": concept_sets(), "random": rows, "layers": [LAYER], "shuffles": 99}
    yield "tcav", cl.tcav(model, table[:6], target=1, score="probability", **test)
    yield (
        "contrast",
        cl.model_contrast(model, model, rows[:6], targets=(1, 1), names=NAMES[:2], **test),
    )
    yield "integrated", cl.integrated_sensitivity(model, rows[:6], concepts=concepts, target=1)
    measures = dict(zip(NAMES, rows.T, strict=True))
    yield "regression", cl.regression_concepts(model, rows, measures=measures, layer=LAYER)
    labels, brief = model.model(rows).argmax(dim=1), {"concepts": concepts, "training_steps": 20}
    yield "completeness", cl.completeness(model, rows, labels, **brief)
    yield "concept_shap", cl.concept_shap(model, rows, labels, **brief)
    yield "proposals", cl.propose_directions(model, table[:24], layer=LAYER, target=1, candidates=4)
    yield "dissection", cl.dissect(model, pd.concat([table, -table]), target=1, training_steps=2)

    def paint(batch: torch.Tensor, value: str) -> torch.Tensor:
        batch[:, 0] = NAMES.index(value)
        return batch

    yield "causal", cl.causal_effect(model, rows, intervene=paint, values=NAMES[:2], name=NAMES[2])


def images() -> Named:
    model = bundle(picture_model())
    found = cl.discover(model, pictures(16), layer=LAYER, count=2)
    yield "discovery", found.rename(dict(zip(found.names, NAMES, strict=False)))
    x = pictures(1)[0]
    x[:, :4, :4] = 4
    rising = model.model[0][0].weight.sum(dim=(1, 2, 3)).detach().relu()
    concepts = cl.Concepts(
        torch.stack([rising, model.model.head[2].weight[1]]), names=NAMES[:2], layer=LAYER
    )
    yield "basis", cl.basis_decomposition(model, x, concepts=concepts, target=1)
    corner = (x[0] == 4).numpy()
    image = cl.explain(model, x, players=cl.Regions({NAMES[2]: corner}), baseline="zero")
    yield "image", image
    yield (
        "labels",
        cl.label_interactions(model, x, image, concepts=concepts, reference=pictures(99)),
    )


def measured() -> Named:
    """Only the command makes this kind, so a concept's name has to suit a file."""
    name = NAMES[0].replace("/", "")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sets = {"inputs": torch.randn(6, 3), "random": torch.randn(60, 3)}
        for stem, rows in (sets | {name: concept_sets()[NAMES[0]]}).items():
            pd.DataFrame(rows.numpy(), columns=list("xyz")).to_csv(f"{stem}.csv", index=False)
        Path("model.py").write_text("from samples import row_model")
        command = "tcav model.py:row_model --inputs inputs.csv --random random.csv --target 1"
        command += " --shuffles 99 --measure ics --out ."
        options = ["--concept", f"{name}.csv", "--layer", LAYER]
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            main([*command.split(), *options])
        result = cl.load("result.conceptlens")
    yield "measured", result


def bottlenecks() -> Named:
    known = torch.stack([torch.randint(2, (60,)), torch.randint(3, (60,)), torch.randn(60)], dim=1)
    rows, labels = known + 0.4 * torch.randn(60, 3), known[:, 0].long()
    kinds = dict(zip(NAMES, ["binary", NAMES, "continuous"], strict=True))
    model = cl.ConceptBottleneck(nn.Linear(3, 4), features=4, concepts=kinds, classes=CLASSES)
    model = cl.fit_bottleneck(model, rows, known, labels, epochs=2)
    yield "bottleneck", cl.explain_bottleneck(model, rows[0])
    yield "corrections", cl.intervention_curve(model, rows, known, labels)
    yield "leakage", cl.leakage(rows[:, 2].sigmoid(), {NAMES[0]: rows[:, 2] > 1}, rows[:, 2] > 0)


def plans() -> Named:
    walk, jump = NAMES[:2]

    def step(place: int, action: str) -> tuple[int, int] | None:
        if action == walk:
            return place + 1, 1
        return None if place % 3 == 1 else (place + 2, 2)

    road = cl.Simulator(start=0, actions=[walk, jump], step=step, is_goal=lambda at: at >= 8)
    concepts = {NAMES[2]: lambda at: at % 3 == 1}
    yield "plan", cl.explain_plan(road, [walk] * 8, [walk, jump], concepts=concepts)


def language() -> Named:
    import transformers

    vocabulary = {word: k for k, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} [SEP]{% endfor %}"
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    small |= {"intermediate_size": 8, "initializer_range": 0.5}
    writer = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, **small))
    chat = [{"role": hostile("role"), "content": f"{NAMES[0]} a {NAMES[1]}"}]
    sources = cl.Spans(NAMES[:2])
    yield "chat", cl.explain(writer, chat, players=sources, target="a b", tokenizer=tokenizer)

    text = {**small, "vocab_size": 6, "max_position_embeddings": 64, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config=text, vision_config={**small, "image_size": 8, "patch_size": 4}
    )
    x = {"image": torch.rand(3, 8, 8), "text": f"a {NAMES[0]}"}
    players = {"image": cl.Patches((1, 2)), "text": cl.Phrases([NAMES[0]])}
    towers = transformers.CLIPModel(config)
    yield "caption", cl.explain(towers, x, players=players, tokenizer=tokenizer)


def audits() -> Named:
    x, labels = pictures(24) / 2, torch.arange(24) % 2
    x[labels == 1, 0] += 0.5
    x[labels == 1, :, :3, :3] = torch.rand(3, 3, 3)
    model = picture_model()
    features = model.head[:2](model[0](x)).detach()
    model.head[2].weight.data = 40 * torch.stack([features[labels == k].mean(0) for k in (0, 1)])
    model.head[2].bias.data = -model.head[2].weight.data @ features.mean(0)
    given = bundle(model), x, [CLASSES[k] for k in labels]
    audit = cl.audit(*given, layer=LAYER, namer=None)
    yield "audit", audit
    yield "check", cl.check(*given, audit=audit, forbid=1)
    yield "repair", cl.repair(*given, audit=audit, remove=1)
    words = bundle(lambda texts: two_logits([8 * ("odd" in text) - 4 for text in texts]))
    texts = [f"{NAMES[0]} the {'odd' if k else 'even'}" for k in labels]
    yield "text_audit", cl.audit(words, texts, given[2])


def later_audits() -> Named:
    """With edits that remove and swap, facts, groups and a previous model."""
    classes = np.arange(24) % 2
    labels = [CLASSES[k] for k in classes]

    def reading(word: str) -> cl.ModelBundle:
        return bundle(lambda texts: two_logits([8 * (word in t.split()) - 4 for t in texts]))

    endings = ["he is the even", "she is the odd one", "he is the even", "she is the one"]
    texts = [f"{NAMES[0]} {endings[k % 4]} {k}" for k in range(24)]
    given = reading("she"), texts, labels
    more = {"groups": [NAMES[k % 3] for k in range(24)], "previous": reading("odd")}
    audit = cl.audit(*given, **more)
    yield "compared_audit", audit
    yield "compared_check", cl.check(*given, audit=audit, forbid="she", **more)

    x = torch.rand(24, 3, 10, 10) / 4
    masks = torch.zeros(24, 10, 10, dtype=torch.bool)
    masks[:, 1:-1, 1:-1] = True
    x[:, 0] += ~masks * torch.rand(24, 10, 10) * torch.from_numpy(classes).view(-1, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = (
        80 * torch.outer(torch.tensor([0.0, 1]), torch.eye(3)[0])[..., None, None]
    )
    model[0].bias.data = torch.tensor([17.0, 0])
    audit = cl.audit(bundle(model), x, labels, masks=masks, layer="0", namer=None)
    # The colour explains this model, so the edits of surroundings are put in by hand.
    margins = Paste.of(x[:2].numpy(), ~masks[:2].numpy())
    edits = {"background": Backdrop(margins), "frame": Reframe(margins, 0.8)}
    crop = TestedEdit(action="remove", edit=Crop(0.8), hosts=12, flips=1.0, control=0.0)
    findings = tuple(
        dataclasses.replace(
            audit.findings[-1],
            concept=f"concept {k + 1}",
            kind=kind,
            edit=edit,
            other_edits=(crop,),
        )
        for k, (kind, edit) in enumerate(edits.items())
    )
    yield "surroundings_audit", dataclasses.replace(audit, findings=findings)


def write(folder: Path, *, replace: bool) -> None:
    groups = games, explanations, studies, directions, images, measured, bottlenecks, plans
    for group in (*groups, language, audits, later_audits, tables):
        torch.manual_seed(0)
        for name, result in group():
            path = folder / f"{name}.conceptlens"
            is_released = (folder.with_name("format1") / path.name).exists()
            if not is_released and (replace or not path.exists()):
                cl.save(result, path)
                table = json.dumps(result.to_frame().to_dict("list"))
                path.with_suffix(".json").write_text(f"{table}\n")
                print(f"Wrote {path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true")
    write(Path(__file__).resolve().with_name("added"), replace=parser.parse_args().replace)
