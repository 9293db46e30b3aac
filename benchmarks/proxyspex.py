"""Sampled explanations beside shapiq's ProxySPEX: ``python -m benchmarks.proxyspex``."""

import time
import warnings

import numpy as np
import pandas as pd
from shapiq.approximator import ProxySPEX
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

import conceptlens as cl
from benchmarks.fidelity import SENTIMENT
from conceptlens.interactions.single.options import Options
from conceptlens.network.network import Network
from experiments.datasets import DEFAULT_FOLDER, sst2

BUDGET, TERMS, TEST_MASKS = 1024, 60, 256


class LimitedProxySPEX(ProxySPEX):
    """Keeps its ``TERMS`` largest Fourier terms and a constant, refitted as it refits its own."""

    def _refine(self, fourier: dict, coalitions: np.ndarray, values: np.ndarray) -> dict:
        self.kept = sorted(set(fourier) - {()}, key=lambda term: -abs(fourier[term]))[:TERMS]
        self.fit = RidgeCV(np.logspace(-6, 6, 100)).fit(self.parities(coalitions), values)
        return {(): self.fit.intercept_, **dict(zip(self.kept, self.fit.coef_, strict=True))}

    def parities(self, coalitions: np.ndarray) -> np.ndarray:
        return np.transpose([(-1.0) ** coalitions[:, term].sum(axis=1) for term in self.kept])


def compare(bundle: cl.ModelBundle, sentence: str) -> dict[str, float]:
    network, options = Network(bundle), Options()
    masker = options.masker(network, sentence)

    def game(coalitions: np.ndarray) -> np.ndarray:
        with network.running():
            return options.game(network, masker, lambda done: None)(coalitions)

    tests = np.random.default_rng(1).random((TEST_MASKS, len(masker.players))) < 0.5
    truth = game(tests)
    peer = LimitedProxySPEX(n=len(masker.players), index="FBII", max_order=1, random_state=0)
    peer.approximate(BUDGET, game)
    found = {"ProxySPEX": r2_score(truth, peer.fit.predict(peer.parities(tests)))}

    marks: list[float] = []
    hooks = [
        bundle.model.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter())),
        bundle.model.register_forward_hook(lambda *_: marks.append(time.perf_counter())),
    ]
    for budget in (BUDGET, BUDGET // 2):
        marks.clear()
        started = time.perf_counter()
        e = cl.explain(bundle, sentence, budget=budget, max_concepts=TERMS, progress=False)
        found[f"all else / model, {budget}"] = (time.perf_counter() - started) / sum(marks) - 1
        found[f"conceptlens, {budget}"] = r2_score(truth, e.predict(tests))
    for hook in hooks:
        hook.remove()
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    model, texts = cl.load_model(SENTIMENT), sst2(DEFAULT_FOLDER, "dev").sentence
    rows = []
    for text in texts[texts.str.split().str.len().between(25, 40)][:20]:
        rows.append(compare(model, text))
        print(f"{len(rows)} of 20:", *(f"{value:.3f}" for value in rows[-1].values()), flush=True)
    table = pd.DataFrame(rows)
    print(table.agg(["mean", "min", "max"]).T.round(3))
    print(
        "Wins over ProxySPEX:",
        table.filter(like="conceptlens").gt(table.ProxySPEX, axis=0).sum().to_dict(),
    )
