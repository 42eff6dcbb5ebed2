"""The network's arithmetic: its layers, and their training by Adam in PyTensor."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bqr._maths.pinball import pinball

Layers = list[tuple[Any, Any]]

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def initial_layers(sizes: Sequence[int], random: np.random.RandomState) -> Layers:
    """Draw W ~ N(0, 1/inputs), with biases of zero."""
    return [(random.normal(0, n**-0.5, (n, m)), np.zeros(m)) for n, m in pairwise(sizes)]


def forward(layers: Layers, inputs: Any, sigmoid: Callable[[Any], Any]) -> Any:
    """Apply h ↦ sigmoid(hW + b) and then a linear layer, to NumPy and PyTensor arrays alike."""
    for matrix, bias in layers[:-1]:
        inputs = sigmoid(inputs @ matrix + bias)
    matrix, bias = layers[-1]
    return inputs @ matrix + bias


def train(
    start: Layers,
    inputs: np.ndarray,
    response: np.ndarray,
    weights: np.ndarray,
    levels: np.ndarray,
    rates: np.ndarray,
) -> tuple[Layers, np.ndarray]:
    """Take one full-batch step at each rate; return the layers and the loss before each step."""
    import pytensor
    import pytensor.tensor as pt
    from pytensor.compile.mode import Mode

    layers = [(pytensor.shared(matrix), pytensor.shared(bias)) for matrix, bias in start]
    parameters = [parameter for layer in layers for parameter in layer]
    residual = response[:, None] - forward(layers, pytensor.shared(inputs), pt.sigmoid)
    # L = Σᵢ wᵢ Σₖ ρₖ(yᵢ − fₖ(xᵢ)) / Σᵢ wᵢ
    loss = (pinball(residual, levels) * (weights / weights.sum())[:, None]).sum()

    step, rate = pt.dscalar("step"), pt.dscalar("rate")
    updates = {}
    gradients: Any = pytensor.grad(loss, parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        # Adam: m ← β₁m + (1−β₁)g, v ← β₂v + (1−β₂)g², θ ← θ − rate · m̂/(√v̂ + ε)
        m, v = (pytensor.shared(np.zeros_like(parameter.get_value())) for _ in range(2))
        updates[m] = _BETA1 * m + (1 - _BETA1) * gradient
        updates[v] = _BETA2 * v + (1 - _BETA2) * gradient**2
        m_hat, v_hat = updates[m] / (1 - _BETA1**step), updates[v] / (1 - _BETA2**step)
        updates[parameter] = parameter - rate * m_hat / (pt.sqrt(v_hat) + _EPSILON)

    # The graph runs on NumPy: compiling it would take longer than a typical fit.
    advance = pytensor.function([step, rate], loss, updates=updates, mode=Mode("py", "None"))
    losses = np.array([advance(*pair) for pair in enumerate(rates, start=1)])
    return [(matrix.get_value(), bias.get_value()) for matrix, bias in layers], losses
