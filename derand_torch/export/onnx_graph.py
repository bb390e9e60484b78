"""A distilled model as an ONNX graph over raw columns. It is put together directly, with no tracing."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from derand_torch.errors import DerandError
from derand_torch.export.artifact import MARK, Answers, Artifact, Runner, contract
from derand_torch.export.raw_columns import UNSEEN, Categories, Column, as_days
from derand_torch.export.raw_model import MOST_LOG_ODDS, Among, Leaf, RawModel, Slope, Split, Thresholds, Tree

_OPSETS = {"": 21, "ai.onnx.ml": 5}  # the first whose trees give float64
_AT_MOST = 0
_MEMBER = 6
_LARGEST_SINGLE = 1e38
_TYPES = {
    "number": "float64",
    "boolean": "float64, 1 or 0",
    "date": "float64, days since 1970-01-01 UTC",
    "category": "string",
}


def onnx_artifact(raw: RawModel) -> Artifact:
    _require_expressible(raw)
    outputs = [raw.output_name(name) for name in ("decision", "score")]
    stated = contract(
        raw,
        'The graph takes one 1-D input for each of these columns, under its name. NaN or "" is missing.',
        range(len(raw.columns)),
        _TYPES,
        f"It gives {outputs[0]} (1 for {raw.labels[1]!r}, 0 for {raw.labels[0]!r}) and {outputs[1]}.",
    )
    graph = _Graph(raw)
    margin = graph.margin()
    graph.add("Cast", graph.add("Greater", margin, 0.0), to=TensorProto.INT64, output=outputs[0])
    graph.add("Identity", graph.score(margin), output=outputs[1])

    def column_of(name: str, type: int) -> Any:
        return helper.make_tensor_value_info(name, type, ["rows"])

    inputs = [
        column_of(column.name, TensorProto.STRING if isinstance(column, Categories) else TensorProto.DOUBLE)
        for column in raw.columns
    ]
    results = list(map(column_of, outputs, (TensorProto.INT64, TensorProto.DOUBLE)))
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "distilled", inputs, results, graph.constants),
        opset_imports=[helper.make_opsetid(*pair) for pair in _OPSETS.items()],
        producer_name=MARK,
        doc_string=stated,
    )
    content = model.SerializeToString()
    return Artifact(content, stated, "ONNX Runtime", "onnxruntime", partial(_start, content, raw))


def _require_expressible(raw: RawModel) -> None:
    for place, column in enumerate(raw.columns):
        if not column.name:
            raise DerandError("An input of an ONNX graph needs a name. Name the column '', and train again.")
        if isinstance(column, Categories) and raw.tells_apart(
            place, column.missing, column.texts.get("", UNSEEN)
        ):
            raise DerandError(
                f"The model tells an empty text in column {column.name!r} from a missing value, and ONNX "
                "has only the empty text for both. Use --sql, or train with a word in its place."
            )


class _Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, raw: RawModel) -> None:
        self.raw = raw
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.prefix = "_"
        while any(column.name.startswith(self.prefix) for column in raw.columns):
            self.prefix += "_"
        self.values = {place: self._value(raw.columns[place]) for place in raw.used}

    def add(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """An input is a name, or else a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"{self.prefix}node{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def margin(self) -> str:
        raw = self.raw
        *trees, constant = raw.trees
        assert isinstance(constant, Leaf)
        rows = self.add("Shape", raw.columns[0].name)
        terms = [self.add("Expand", float(constant.value), rows), *map(self._slope, raw.slopes)]
        if trees:
            terms.append(self._forest(trees))
        return self.add("Sub", self.add("Mul", self.add("Sum", *terms), raw.unit), raw.cut)

    def score(self, margin: str) -> str:
        ends, *lines = np.array(self.raw.link).T
        is_past = self.add("Greater", self.add("Unsqueeze", margin, [1]), ends)
        piece = self.add("ReduceSum", self.add("Cast", is_past, to=TensorProto.INT32), [1], keepdims=0)
        start, log_odds, slope = (self.add("Gather", values, piece) for values in lines)
        log_odds = self.add("Add", log_odds, self.add("Mul", slope, self.add("Sub", margin, start)))
        odds_against = self.add("Exp", self.add("Neg", self._clipped(log_odds, MOST_LOG_ODDS)))
        return self.add("Reciprocal", self.add("Add", odds_against, 1.0))

    def _constant(self, value: Any) -> str:
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _value(self, column: Column) -> str:
        """A category's code, or a number that is NaN wherever it is missing."""
        if isinstance(column, Categories):
            codes = column.texts | {"": column.missing}
            found = self.add(
                "LabelEncoder",
                column.name,
                domain="ai.onnx.ml",
                keys_strings=list(codes),
                values_int64s=list(codes.values()),
                default_int64=UNSEEN,
            )
            return self.add("Cast", found, to=TensorProto.DOUBLE)
        value = column.name
        for number in column.placeholders:
            value = self.add("Where", self.add("Equal", value, number), math.nan, value)
        return value

    def _slope(self, slope: Slope) -> str:
        value = self.values[slope.column]
        number = self._single(value, _LARGEST_SINGLE) if slope.feature.single else value
        standardised = self.add("Div", self.add("Sub", number, slope.feature.mean), slope.feature.scale)
        whole = self.add("Round", self._single(self.add("Mul", standardised, slope.steps), slope.limit))
        return self.add("Where", self.add("IsNaN", value), 0.0, self.add("Mul", whole, float(slope.weight)))

    def _clipped(self, number: str, limit: float) -> str:
        return self.add("Clip", number, -limit, limit)

    def _single(self, number: str, limit: float) -> str:
        single = self.add("Cast", self._clipped(number, limit), to=TensorProto.FLOAT)
        return self.add("Cast", single, to=TensorProto.DOUBLE)

    def _forest(self, trees: list[Tree]) -> str:
        features = {name: place for place, name in enumerate(self.values.values())}
        sides: dict[tuple[int, Thresholds], str] = {}
        splits: list[dict[str, Any]] = []
        members: list[float] = []
        leaves: list[float] = []

        def place_of(node: Tree) -> int:
            if isinstance(node, Leaf):
                leaves.append(node.value)
                return len(leaves) - 1
            place = len(splits)
            fields: dict[str, Any] = {}
            splits.append(fields)
            test = node.test
            feature = self.values[node.column]
            if isinstance(test, Among):
                members.extend([*test.codes, math.nan])
                fields |= {"modes": _MEMBER, "splits": 0.0, "missing_value_tracks_true": 0}
            else:
                edge = test.edges[0] if test.edges else math.inf
                if len(test.edges) > 1:
                    if (node.column, test) not in sides:
                        sides[node.column, test] = self._side(feature, test)
                    feature, edge = sides[node.column, test], 0.5
                fields |= {"modes": _AT_MOST, "splits": edge}
                fields["missing_value_tracks_true"] = int(test.missing_goes_left)
            fields["featureids"] = features.setdefault(feature, len(features))
            for side, child in (("true", node.left), ("false", node.right)):
                fields[f"{side}nodeids"] = place_of(child)
                fields[f"{side}leafs"] = int(not isinstance(child, Split))
            return place

        roots = [place_of(tree) for tree in trees]
        attributes: dict[str, Any] = {f"nodes_{name}": [each[name] for each in splits] for name in splits[0]}
        attributes["nodes_modes"] = _tensor(attributes["nodes_modes"], np.uint8)
        attributes["nodes_splits"] = _tensor(attributes["nodes_splits"])
        if members:
            attributes["membership_values"] = _tensor(members)
        sums = self.add(
            "TreeEnsemble",
            self.add("Concat", *(self.add("Unsqueeze", name, [1]) for name in features), axis=1),
            domain="ai.onnx.ml",
            n_targets=1,
            tree_roots=roots,
            leaf_targetids=[0] * len(leaves),
            leaf_weights=_tensor(leaves),
            **attributes,
        )
        return self.add("Squeeze", sums, [1])

    def _side(self, value: str, test: Thresholds) -> str:
        """For a test with several edges: 0 for left, 1 for right, and NaN for missing."""
        is_right = reduce(partial(self.add, "Xor"), [self.add("Greater", value, edge) for edge in test.edges])
        return self.add(
            "Where", self.add("IsNaN", value), value, self.add("Cast", is_right, to=TensorProto.DOUBLE)
        )


def _tensor(values: list[Any], dtype: type = np.float64) -> Any:
    return numpy_helper.from_array(np.array(values, dtype))


def _start(content: bytes, raw: RawModel) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def passed(cells: pd.Series, type: str) -> np.ndarray:
        if type == "category":
            return cells.astype("string").fillna("").to_numpy(object)
        return (as_days(cells) if type == "date" else cells).to_numpy(np.float64)

    def run(frame: pd.DataFrame) -> Answers:
        inputs = {column.name: passed(frame[column.name], column.type) for column in raw.columns}
        decisions, scores = session.run(None, inputs)
        return Answers(decisions == 1, scores=scores)

    return run
