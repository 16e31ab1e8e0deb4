"""Measuring the activations inside an ONNX graph, and deriving quantisation ranges from the statistics."""

import hashlib
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime import Engine, InputError
from runtime.backends.cpu import CpuRunner
from runtime.backends.onnxruntime import cpu_session
from runtime.files import atomic, cache_folder
from runtime.spec import Spec

from .graphs import add_constant, add_node, float_tensors, to_bytes, values_of
from .reporter import SILENT, Reporter

FORMAT = 1  # This is the version of the cache files.
PERCENTILE = 99.999  # The method "percentile" clips absolute values above this percentile.
SAMPLE_STRIDE = 31  # Histograms count every 31st value. A prime stride reaches every row, column and channel.

# The histogram bin of an absolute value is the top 16 bits of its float32 encoding. That makes 128 bins for each power
# of two across all of FP32, so no first pass is needed to find the histogram's range.
_DROPPED_BITS = 16
_BINS = 2**15
_LAST_FINITE_BIN = 0x7F7F
_UPPER_EDGES = (np.arange(1, _BINS + 1, dtype=np.uint32).clip(max=_LAST_FINITE_BIN) << _DROPPED_BITS).view(np.float32)

_END_OF_AXIS = 2**62  # ONNX's Slice clamps its end to the length of the axis.

Readings = dict[str, dict[str, np.ndarray]]  # It holds one run's results as {reduction: {tensor name: value}}.


@dataclass(frozen=True)
class Statistics:
    """Each field maps tensor names to a statistic over all the calibration clips."""

    low: dict[str, np.ndarray]
    high: dict[str, np.ndarray]
    histogram: dict[str, np.ndarray]  # The histograms count absolute values.
    channel_mean: dict[str, np.ndarray]

    def ranges(self, method: str) -> dict[str, tuple[float, float]]:
        """Return each tensor's (low, high). The methods "percentile" and "entropy" clip outliers; "minmax" does not."""
        find_threshold = {"minmax": lambda _: np.inf, "percentile": _percentile, "entropy": _entropy}[method]
        ranges = {}
        for name, histogram in self.histogram.items():
            threshold = find_threshold(histogram)
            ranges[name] = (max(float(self.low[name]), -threshold), min(float(self.high[name]), threshold))
        return ranges


def measure(
    model: ir.Model,
    spec: Spec,
    clips: Sequence[np.ndarray],
    tensors: Sequence[str],
    averaged: Sequence[str],
    reporter: Reporter = SILENT,
) -> Statistics:
    """Measure the extremes and histograms of `tensors`, and the channel means of the `averaged` tensors.

    The result is cached under a checksum of the graph with its weights, the tensors' names and the clips.
    """
    checksum = hashlib.sha256(ir.to_proto(model.graph).SerializeToString())
    checksum.update(" ".join(tensors).encode())
    for clip in clips:
        checksum.update(clip.tobytes())
    path = cache_folder() / f"ranges-v{FORMAT}" / f"{checksum.hexdigest()[:32]}.npz"
    fields = {"low": tensors, "high": tensors, "histogram": tensors, "channel_mean": averaged}
    # A missing or damaged cache file is simply measured again.
    with suppress(OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        stored = np.load(file)
        return Statistics(**{field: {name: stored[f"{field}:{name}"] for name in fields[field]} for field in fields})

    statistics = _collect(model, spec, reporter.track(clips, "Calibration clips"), tensors, averaged)
    arrays = {f"{field}:{name}": getattr(statistics, field)[name] for field in fields for name in fields[field]}
    with suppress(OSError, InputError), atomic(path) as temporary:  # An unwritable cache is not an error.
        np.savez_compressed(temporary, **arrays)
    return statistics


def _collect(
    model: ir.Model, spec: Spec, clips: Iterable[np.ndarray], tensors: Sequence[str], averaged: Sequence[str]
) -> Statistics:
    """Run the graph on the clips, and accumulate the statistics that `measure` returns."""
    low = {name: np.zeros(()) for name in tensors}
    high = {name: np.zeros(()) for name in tensors}
    histogram = {name: np.zeros(_BINS, np.int64) for name in tensors}
    sum_of_means = {name: np.zeros(()) for name in averaged}
    runs = 0
    wanted = {"low": tensors, "high": tensors, "sample": tensors, "channel_mean": averaged}
    for readings in observe(model, spec, clips, wanted):
        runs += 1
        for name in tensors:
            low[name] = np.minimum(low[name], readings["low"][name])
            high[name] = np.maximum(high[name], readings["high"][name])
            bins = np.abs(readings["sample"][name]).view(np.uint32) >> _DROPPED_BITS
            histogram[name] += np.bincount(bins, minlength=_BINS)
        for name in averaged:
            sum_of_means[name] = sum_of_means[name] + readings["channel_mean"][name]
    return Statistics(low, high, histogram, {name: total / runs for name, total in sum_of_means.items()})


def peaks(model: ir.Model, spec: Spec, clips: Iterable[np.ndarray]) -> dict[str, float]:
    """Return the largest absolute value of each FP32 tensor, including the weights."""
    largest = {str(tensor.name): 0.0 for tensor in float_tensors(model)}
    for readings in observe(model, spec, clips, {"low": largest, "high": largest}):
        for name in largest:
            largest[name] = max(largest[name], -float(readings["low"][name]), float(readings["high"][name]))
    for name, weight in model.graph.initializers.items():
        if weight.dtype == ir.DataType.FLOAT:
            largest[name] = float(np.abs(values_of(weight)).max(initial=0))
    return largest


def observe(
    model: ir.Model, spec: Spec, clips: Iterable[np.ndarray], wanted: Mapping[str, Collection[str]]
) -> Iterator[Readings]:
    """Run the graph on the clips, and yield the readings of each run.

    `wanted` lists the tensors for each reduction: "low", "high", "sample" or "channel_mean". Each tensor is reduced
    inside the graph as soon as it is computed, so this needs little more memory than an ordinary run.
    """
    model = model.clone()
    tensors = ir.convenience.create_value_mapping(model.graph)
    output_names: dict[str, dict[str, str]] = {reduction: {} for reduction in wanted}
    for reduction, names in wanted.items():
        for name in names:
            output = _add_reduction(model.graph, reduction, tensors[name])
            model.graph.outputs.append(output)
            output_names[reduction][name] = str(output.name)
    session = cpu_session(to_bytes(model), as_written=True)
    all_outputs = [str(output.name) for output in model.graph.outputs]
    runs: list[dict[str, np.ndarray]] = []

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = dict(zip(all_outputs, session.run(all_outputs, inputs), strict=True))
        runs.append(results)
        return results

    # The clips go through an Engine, because a graph that takes one frame at a time needs several runs for a clip, with
    # its state carried from run to run.
    with Engine(CpuRunner(spec, "", run)) as engine:
        for clip in clips:
            engine(clip)
            for results in runs:
                yield {
                    reduction: {name: results[output] for name, output in outputs.items()}
                    for reduction, outputs in output_names.items()
                }
            runs.clear()


def _add_reduction(graph: ir.Graph, reduction: str, tensor: ir.Value) -> ir.Value:
    """Add the nodes that compute one of the reductions of `observe`, and return their output."""

    def apply(operator: str, source: ir.Value, *arguments: list[int], **attributes: int) -> ir.Value:
        name = f"{tensor.name}:{reduction}.{operator}"
        constants = [add_constant(graph, f"{name}{i}", np.array(value, np.int64)) for i, value in enumerate(arguments)]
        result = add_node(graph, operator, [source, *constants], name, ir.DataType.FLOAT, **attributes)
        result.shape = None
        return result

    if reduction == "sample":
        flat = apply("Reshape", tensor, [-1])
        # These are the starts, ends, axes and steps.
        return apply("Slice", flat, [0], [_END_OF_AXIS], [0], [SAMPLE_STRIDE])
    if reduction == "channel_mean":
        # A feature map is (batch, channels, height, width). Any other input of a layer is (batch, tokens, channels).
        is_feature_map = len(tensor.shape or ()) == 4
        return apply("ReduceMean", tensor, [0, 2, 3] if is_feature_map else [0, 1], keepdims=0)
    return apply({"low": "ReduceMin", "high": "ReduceMax"}[reduction], tensor, keepdims=0)


def _percentile(histogram: np.ndarray) -> float:
    """Return the clipping threshold below which `PERCENTILE` percent of the absolute values lie."""
    return float(_UPPER_EDGES[np.searchsorted(histogram.cumsum(), histogram.sum() * PERCENTILE / 100)])


def _entropy(histogram: np.ndarray, levels: int = 128, bins: int = 2048, smoothing: float = 1e-3) -> float:
    """Return the clipping threshold at which quantising to `levels` values minimises the KL divergence."""
    counts = histogram[1:]  # The first bin is left out, because a ReLU's zeros are exact at any threshold.
    if not counts.any():
        return np.inf
    # Resample the logarithmic histogram into `bins` bins of equal width.
    edges = np.linspace(0, _UPPER_EDGES[np.flatnonzero(histogram)[-1]], bins + 1)
    linear_counts = np.diff(np.interp(edges, _UPPER_EDGES, np.r_[0, counts.cumsum()]))

    def divergence(end: int) -> float:
        # Clipping moves the outliers into the last bin.
        clipped = np.r_[linear_counts[: end - 1], linear_counts[end - 1 :].sum()]
        occupied = clipped > 0
        # Quantisation spreads the total of each level evenly over that level's occupied bins.
        level_totals = linear_counts[:end].reshape(levels, -1).sum(1, keepdims=True)
        by_level = occupied.reshape(levels, -1)
        quantised = (by_level * level_totals / by_level.sum(1, keepdims=True).clip(1)).ravel() + smoothing
        p = clipped[occupied] / clipped.sum()
        q = quantised[occupied] / quantised.sum()
        return float((p * np.log(p / q)).sum())

    return float(edges[min(range(2 * levels, bins + 1, levels), key=divergence)])
