"""Laws: probability distributions of x, of y given x, or of (x, y)."""

from jaxrisk.parts.laws.base import Law
from jaxrisk.parts.laws.continuous import MultivariateNormal, Normal, Uniform
from jaxrisk.parts.laws.discrete import Discrete, Finite
from jaxrisk.parts.laws.finite import Bernoulli, Categorical
from jaxrisk.parts.laws.joint import Joint, Sampler
from jaxrisk.tasks.population.divergence import kl_divergence
from jaxrisk.tasks.population.gaussian import gaussian_mle
from jaxrisk.tasks.population.result import GaussianFit

__all__ = [
    "Bernoulli",
    "Categorical",
    "Discrete",
    "Finite",
    "GaussianFit",
    "Joint",
    "Law",
    "MultivariateNormal",
    "Normal",
    "Sampler",
    "Uniform",
    "gaussian_mle",
    "kl_divergence",
]
