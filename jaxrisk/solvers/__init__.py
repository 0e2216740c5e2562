"""Solvers that can be named. `solver=None` takes the fastest method that is known for the problem."""

from jaxrisk.solvers.named.gradient_descent import GradientDescent
from jaxrisk.solvers.named.majorization import MM
from jaxrisk.solvers.named.optimizer import Optax
from jaxrisk.solvers.named.quadratic_bound import QuadraticBound

__all__ = ["MM", "GradientDescent", "Optax", "QuadraticBound"]
