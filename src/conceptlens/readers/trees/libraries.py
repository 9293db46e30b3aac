"""The trees of scikit-learn, XGBoost, LightGBM and CatBoost, each from its library's own dump.

Treelite reads three of these, but none of them with categories that are text.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conceptlens.readers.categories import as_fitted
from conceptlens.readers.inspection import comes_from, last_step
from conceptlens.readers.trees.splits import (
    Forest,
    Split,
    Tree,
    by_features,
    joined,
    numbers_in,
    of_one_output,
)

_FORESTS = ("BaseDecisionTree", "BaseForest")


def has_trees(estimator: Any) -> bool:
    """Whether ``forest_of`` knows its kind."""
    return _reader(last_step(estimator)) is not None


def averages_trees(estimator: Any) -> bool:
    """Whether it is a tree or a random forest, whose leaves hold probabilities and no logits."""
    return _is_a(last_step(estimator), *_FORESTS)


def forest_of(estimator: Any) -> Forest:
    """Its trees, with any steps of a pipeline before them."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not hasattr(estimator, "steps"):
        read = _reader(estimator)
        assert read is not None
        forest = read(estimator)
        return replace(forest, goes_left=lambda rows: forest.goes_left(as_fitted(estimator, rows)))
    inner = forest_of(estimator[-1])

    def goes_left(rows: Any) -> np.ndarray:
        rows = as_fitted(estimator, rows)
        return inner.goes_left(estimator[:-1].transform(rows) if len(estimator) > 1 else rows)

    return replace(inner, goes_left=goes_left)


def _reader(model: Any) -> Callable[[Any], Forest] | None:
    readers = {"xgboost": _of_xgboost, "lightgbm": _of_lightgbm, "catboost": _of_catboost}
    if _is_a(model, *_FORESTS):
        return _of_forest
    if _is_a(model, "BaseGradientBoosting"):
        return _of_boosting
    if _is_a(model, "BaseHistGradientBoosting"):
        return _of_histograms
    return next((read for name, read in readers.items() if comes_from(model, name)), None)


def _is_a(model: Any, *names: str) -> bool:
    return comes_from(model, "sklearn") and any(
        kind.__name__ in names for kind in type(model).__mro__
    )


def _of_forest(model: Any) -> Forest:
    members = getattr(model, "estimators_", [model])
    trees = []
    for member in members:
        tree = _of_sklearn(member.tree_)
        trees.append(tree._replace(values=tree.values / len(members)))
    return by_features(trees, partial(numbers_in, kind=np.float32))


def _of_boosting(model: Any) -> Forest:
    trees = []
    for (_, output), member in np.ndenumerate(model.estimators_):
        tree = _of_sklearn(member.tree_)
        values = of_one_output(
            model.learning_rate * tree.values, output, model.estimators_.shape[1]
        )
        trees.append(tree._replace(values=values))
    return by_features(trees, partial(numbers_in, kind=np.float32))


def _of_sklearn(tree: Any) -> Tree:
    is_inner = tree.children_left >= 0
    tests = (tree.feature, tree.threshold, tree.missing_go_to_left.astype(bool))
    splits = list(map(Split, *(each[is_inner].tolist() for each in tests)))
    values = tree.value[~is_inner].reshape((~is_inner).sum(), -1)
    return Tree(tree.children_left, tree.children_right, splits, values)


def _of_histograms(model: Any) -> Forest:
    """scikit-learn has no public form of these trees. The model's own call guards this reading."""
    trees = []
    for members in model._predictors:
        for output, member in enumerate(members):
            nodes = member.nodes
            is_leaf = nodes["is_leaf"].astype(bool)
            splits = []
            for node in nodes[~is_leaf]:
                categories = None
                if node["is_categorical"]:
                    words = member.raw_left_cat_bitsets[node["bitset_idx"]].astype("<u4")
                    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
                    categories = tuple(np.flatnonzero(bits).tolist())
                test = node["feature_idx"], node["num_threshold"], bool(node["missing_go_to_left"])
                splits.append(Split(*test, categories))
            left, right = (
                np.where(is_leaf, -1, nodes[each].astype(int)) for each in ("left", "right")
            )
            trees.append(
                Tree(
                    left,
                    right,
                    splits,
                    of_one_output(nodes["value"][is_leaf], output, len(members)),
                )
            )
    return by_features(trees, partial(model._preprocess_X, reset=False))


def _of_xgboost(model: Any) -> Forest:
    booster = model
    if hasattr(model, "get_booster"):  # Its predict stops at the best round, unlike a booster's.
        booster = model.get_booster()
        booster = booster[: getattr(model, "best_iteration", booster.num_boosted_rounds() - 1) + 1]
    dump = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    outputs = max(dump["tree_info"]) + 1
    trees = []
    for tree, output in zip(dump["trees"], dump["tree_info"], strict=True):
        left = np.array(tree["left_children"])
        numbers = np.array(tree["split_conditions"], dtype=np.float32)
        thresholds = np.nextafter(numbers, np.float32(-np.inf)).tolist()  # It tests "less than".
        spans = zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
        sets = (tuple(tree["categories"][start : start + size]) for start, size in spans)
        categories = dict(zip(tree["categories_nodes"], sets, strict=True))
        splits = [
            Split(
                tree["split_indices"][k],
                thresholds[k],
                bool(tree["default_left"][k]),
                categories.get(k),
                False,
            )
            for k in np.flatnonzero(left >= 0).tolist()
        ]
        values = of_one_output(numbers[left < 0], output, outputs)
        trees.append(Tree(left, np.array(tree["right_children"]), splits, values))
    missing = getattr(model, "missing", np.nan)

    def numbers_of(rows: Any) -> np.ndarray:
        numbers = numbers_in(rows, np.float32, absent=np.nan)
        return np.where(numbers == missing, np.nan, numbers)

    return by_features(trees, numbers_of)


def _of_lightgbm(model: Any) -> Forest:
    dump = getattr(model, "booster_", model).dump_model()
    outputs = dump["num_tree_per_iteration"]
    averaged = len(dump["tree_info"]) // outputs if dump["average_output"] else 1
    trees = []
    zero_is_missing = set()
    for position, tree in enumerate(dump["tree_info"]):
        nodes = list(_breadth_first(tree["tree_structure"]))
        inner = [node for node in nodes if "left_child" in node]
        is_inner = np.array(["left_child" in node for node in nodes])
        left = np.where(is_inner, 2 * is_inner.cumsum() - 1, -1)
        values = [node["leaf_value"] / averaged for node in nodes if "left_child" not in node]
        splits = [*map(_split_of_lightgbm, inner)]
        trees.append(
            Tree(left, left + 1, splits, of_one_output(values, position % outputs, outputs))
        )
        zero_is_missing |= {
            node["split_feature"] for node in inner if node["missing_type"] == "Zero"
        }

    def numbers_of(rows: Any) -> np.ndarray:
        numbers = numbers_in(rows, np.float64)
        is_gap = (numbers == 0) & np.isin(np.arange(numbers.shape[1]), list(zero_is_missing))
        return np.where(is_gap, np.nan, numbers)

    return by_features(trees, numbers_of)


def _breadth_first(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    nodes = [root]
    for node in nodes:
        yield node
        nodes.extend(node[side] for side in ("left_child", "right_child") if side in node)


def _split_of_lightgbm(node: dict[str, Any]) -> Split:
    threshold = node["threshold"]
    if node["decision_type"] == "==":
        return Split(node["split_feature"], 0, False, tuple(map(int, str(threshold).split("||"))))
    # Where it was trained with no missing values, it takes them for zeros.
    missing_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
    return Split(node["split_feature"], threshold, missing_left)


def _of_catboost(model: Any) -> Forest:
    """A tree makes one split at each depth, and a leaf's number holds their outcomes as bits."""
    if model.get_all_params().get("grow_policy", "SymmetricTree") != "SymmetricTree":
        raise NotImplementedError("its trees are not symmetric")
    counts = model.get_tree_leaf_counts().astype(int)
    scale, _ = model.get_scale_and_bias()
    values = scale * model.get_leaf_values().reshape(counts.sum(), -1)
    trees = []
    for tree, leaves in enumerate(np.split(values, counts.cumsum()[:-1])):
        depth = len(leaves).bit_length() - 1
        nodes = np.arange(2 * len(leaves) - 1)
        left = np.where(nodes < len(leaves) - 1, 2 * nodes + 1, -1)
        # The root takes the highest bit, so that the leaves come in the order of their numbers.
        splits = [(tree, depth - 1 - level) for level in range(depth) for _ in range(1 << level)]
        trees.append(Tree(left, left + 1, splits, leaves))

    def goes_left(splits: list[tuple[int, int]], rows: Any) -> np.ndarray:
        numbers, bits = np.array(splits, dtype=np.uint32).T
        return np.asarray(model.calc_leaf_indexes(rows)[:, numbers] >> bits & 1 == 0)

    return joined(trees, goes_left)
