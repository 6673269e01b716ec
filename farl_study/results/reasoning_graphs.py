"""Reasoning graphs (Minegishi et al., 2025): steps clustered into nodes, and a path per thought."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from sklearn.cluster import KMeans

from farl_study.results.mechanism import AnalysisFolder, GraphMeasures, Unmeasurable

_FEWEST_STEPS_PER_NODE = 2


def vectors_file(folder: AnalysisFolder, row: int) -> Path:
    """Where the step vectors of a set's `row`th thought lie."""
    return folder.path / f"{row:05}.safetensors"


def load_vectors(folder: AnalysisFolder, row: int) -> NDArray[np.float32]:
    if not (path := vectors_file(folder, row)).exists():
        raise Unmeasurable(f"{path} is gone. Run farl graph again with the same flags.")
    return load_file(path)["steps"]


def check_enough_steps(steps: int, nodes: int) -> None:
    """With about a node per step no path can return, and every cycle count would be 0."""
    if steps < _FEWEST_STEPS_PER_NODE * nodes:
        raise Unmeasurable(
            f"The thoughts have {steps} steps in all, too few for {nodes} nodes. Give farl graph "
            f"a higher --limit, or --nodes at most {steps // _FEWEST_STEPS_PER_NODE}."
        )


def measure_graphs(
    thoughts: Sequence[NDArray[np.float32]], nodes: int, seed: int
) -> tuple[list[GraphMeasures], float]:
    """Cluster the steps of all thoughts together, and measure each thought's path.

    Distances are in units of the steps' spread, the root mean square of their distance from their
    mean, which is returned too. Training can scale all hidden states, and with them a raw diameter.
    """
    steps = np.concatenate(thoughts)
    check_enough_steps(len(steps), nodes)
    spread = math.sqrt(steps.var(0).sum())
    clusters = KMeans(nodes, random_state=seed % 2**32, copy_x=False).fit_predict(steps)
    paths = np.split(clusters, np.cumsum([len(thought) for thought in thoughts])[:-1])
    hops = (np.linalg.norm(np.diff(thought, axis=0), axis=1) / spread for thought in thoughts)
    measures = [measure_path(p.tolist(), h.tolist()) for p, h in zip(paths, hops, strict=True)]
    return measures, spread


def measure_path(path: Sequence[int], distances: Sequence[float]) -> GraphMeasures:
    """`distances[i]` lies between steps i and i + 1. An edge taken twice keeps the shorter."""
    graph = nx.DiGraph()
    graph.add_nodes_from(path)
    for distance, (here, there) in sorted(zip(distances, pairwise(path), strict=True)):
        if here != there and not graph.has_edge(here, there):
            graph.add_edge(here, there, weight=distance)
    reached = (max(lengths.values()) for _, lengths in nx.all_pairs_dijkstra_path_length(graph))
    return GraphMeasures(
        steps=len(path),
        cycles=_cycles(path),
        diameter=float(max(reached)),
        small_world=_small_world(graph.to_undirected()),
    )


def _cycles(path: Sequence[int]) -> int:
    """The returns to the first node that is revisited. Staying in a node is no return."""
    visits = [node for node, _ in groupby(path)]
    revisited = (node for at, node in enumerate(visits) if node in visits[:at])
    return next((visits.count(node) - 1 for node in revisited), 0)


def _small_world(graph: nx.Graph) -> float | None:
    """(C / C_random) / (L / L_random). Below three nodes, L_random is undefined."""
    nodes = graph.number_of_nodes()
    if nodes < 3:
        return None
    degree = 2 * graph.number_of_edges() / nodes
    clustering = nx.average_clustering(graph) / (degree / (nodes - 1))
    length = nx.average_shortest_path_length(graph) / (math.log(nodes) / math.log(degree))
    return float(clustering / length)
